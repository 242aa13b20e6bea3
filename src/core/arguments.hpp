// The checks that all operations share.
#pragma once

#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilewright {

/// The types that an argument may have.
struct TypeSet {
  uint32_t mask = 0;

  constexpr TypeSet(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) mask |= 1U << static_cast<unsigned>(dtype);
  }
  [[nodiscard]] constexpr bool has(DType dtype) const { return ((mask >> static_cast<unsigned>(dtype)) & 1U) != 0; }
};

inline constexpr TypeSet kFloats{DType::f32, DType::f16, DType::bf16};
inline constexpr TypeSet kIndices{DType::i32, DType::i64};
inline constexpr TypeSet kBytes{DType::i8, DType::e4m3};

void require_type(std::string_view name, DType dtype, TypeSet allowed);

void require_ungated(Activation activation);
void require_eps(float eps);

/// `axes` names them, such as "(N, K)".
void require_rank(std::string_view name, const TensorView& view, int rank, std::string_view axes);

void require_shape(std::string_view name, const TensorView& view, std::initializer_list<int64_t> shape);

/// The stride between the `count` values of a (count), (count, 1) or (1, count) view; 0 if it holds only one value.
std::optional<int64_t> vector_stride(const TensorView& view, int64_t count);

/// One call's tensors, which must outlive this. All are on one device, and none that is written overlaps another.
class Arguments {
 public:
  void read(std::string_view name, const TensorView& view, TypeSet allowed);
  void read(std::string_view name, const OptionalView& view, TypeSet allowed);

  /// Reads `count` floats along one axis, if they are given.
  VectorRef read_vector(std::string_view name, const OptionalView& view, int64_t count);

  /// Checks a view against all that came before. It may be the very same as `alias`.
  void write(std::string_view name, const TensorView& view, TypeSet allowed, const TensorView* alias = nullptr);

  /// Allocates the result, or checks the view that was given for it against `layout`.
  TensorView result(std::string_view name, const Output& out, const TensorView& layout,
                    const TensorView* alias = nullptr);

 private:
  struct Entry {
    std::string_view name;
    const TensorView* view = nullptr;
  };
  static constexpr int kCapacity = 12;
  std::array<Entry, kCapacity> entries_;
  int count_ = 0;
};

/// A float result's type: the one asked for, else the given view's, else `otherwise`.
DType result_type(const Output& out, std::optional<DType> asked, DType otherwise);

}  // namespace tilewright
