// Lending host memory to the GPU for one call: in place where Metal can wrap its pages, and otherwise as a copy.
#pragma once

#include <bit>
#include <functional>
#include <vector>

#include "metal/runtime.hpp"

namespace tilewright::metal {

/// Wraps a packed weight's storage once, for every loan until the result is dropped. The storage must last as long.
std::shared_ptr<void> keep_wrapped(std::span<std::byte> storage);

/// Collects a problem's pointers, then turns them into GPU addresses.
class Loan {
 public:
  struct Axis {
    int64_t extent, stride;
  };
  enum class Access : uint8_t { read, write };

  template <class T>
  void add(T*& pointer, int element_bytes, std::initializer_list<Axis> axes, Access access = Access::read) {
    add({.address = std::bit_cast<int64_t>(pointer),
         .element_bytes = element_bytes,
         .axes = axes,
         .access = access,
         .point_to = [&pointer](int64_t address) { pointer = std::bit_cast<T*>(address); }});
  }

  void add(MatrixRef& matrix, int64_t batch, int64_t rows, int64_t cols, Access access = Access::read) {
    add(matrix.data, size_of(matrix.dtype),
        {{batch, matrix.batch_stride}, {rows, matrix.row_stride}, {cols, matrix.col_stride}}, access);
  }

  void add(VectorRef& vector, int64_t batch, int64_t count) {
    add(vector.data, size_of(vector.dtype), {{batch, vector.batch_stride}, {count, vector.stride}});
  }

  void add(IndexRef& indices, int64_t count) { add(indices.data, size_of(indices.dtype), {{count, indices.stride}}); }

  /// If `keep_wrapped` has the storage that starts here, the operands that lie in it use that buffer.
  void use_kept(const void* storage);

  /// Operands that share a page share a buffer.
  void lend_to(Queue& queue);

  /// Once the work has run, this brings back what it wrote to copies.
  void take_back() const;

  struct Kept;

 private:
  struct Operand {
    int64_t address;
    int element_bytes;
    std::vector<Axis> axes;
    Access access;
    std::function<void(int64_t)> point_to;
    int64_t first = 0, end = 0;  ///< These bound its bytes.
    int64_t copy_offset = 0;     ///< Its copy lies this far from it, if it has one.
  };

  void add(Operand operand);
  static void lend_pages(std::span<std::byte> pages, std::span<Operand> operands, Queue& queue);

  std::vector<Operand> operands_;
  std::shared_ptr<const Kept> kept_;
};

}  // namespace tilewright::metal
