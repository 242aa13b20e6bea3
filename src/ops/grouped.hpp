// What grouped_linear and moe share: a stack of weights, and the product of groups of rows with it.
#pragma once

#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/route.hpp"
#include "core/staging.hpp"

namespace tilewright {

/// Validates a stack for `x`, with its bias and activation. Its errors use the names that the operation gives them.
/// It holds views that `arguments` refers to, so it must outlive that.
class StackArgument {
 public:
  StackArgument(Arguments& arguments, const TensorView& x, std::string_view name, const WeightStack& stack);
  StackArgument(const StackArgument&) = delete;
  StackArgument& operator=(const StackArgument&) = delete;

  void read_bias(Arguments& arguments, std::string_view name, const OptionalView& bias);
  void set_activation(Activation activation);
  void set_options(const Options& options);

  /// It lacks its rows: m, a, the output, and the groups' addresses.
  [[nodiscard]] const GroupedProduct& product() const { return product_; }

  /// This is (E, N, K), for messages.
  [[nodiscard]] TensorView shape() const;

 private:
  std::string_view name_;
  TensorView storage_;
  GroupedProduct product_;
};

/// The call that plans or launches a product whose rows have been filled in.
GemmCall grouped_call(const GroupedProduct& product);

/// Lists the operands that the products of a plan of `sorted_moe_route` copy.
void add_staged_by_sorted(const Plan& plan, std::vector<std::string>& staged);

/// Hands out aligned parts of a workspace. With no workspace, they get addresses that are fit only for planning.
class WorkspaceParts {
 public:
  explicit WorkspaceParts(std::byte* workspace)
      : base_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace) : kWorkspaceAlignment) {}

  void* take(int64_t count, DType dtype) {
    const uintptr_t address = base_ + bytes_;
    bytes_ += round_up(static_cast<size_t>(count) * size_of(dtype), kWorkspaceAlignment);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  MatrixRef take_rows(int64_t rows, int64_t cols, DType dtype) {
    const int64_t pitch = padded_columns(cols, dtype);
    return {.data = take(rows * pitch, dtype), .row_stride = pitch, .col_stride = 1, .dtype = dtype};
  }

  int32_t* take_indices(int64_t count) { return static_cast<int32_t*>(take(count, DType::i32)); }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

}  // namespace tilewright
