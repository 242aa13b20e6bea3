// CUDA's own spellings over the host model, for kernels that only NVIDIA runs. It also stands in for cuda/launch.hpp
// and for the headers of cuda/ptx that those kernels include.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "core/route.hpp"
#include "model/machine.hpp"
#include "model/nvidia.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)
#define __shared__ thread_local             // blocks run one after another, on one thread
#define __cvta_generic_to_shared(memory) 0  // dynamic shared memory is the model's
#define threadIdx dim3(tilewright::model::thread_id().local)
#define blockIdx dim3(tilewright::model::thread_id().block)

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct int2 {
  int x, y;
};

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline void __syncthreads() { tilewright::model::barrier(); }

using std::isinf;

inline int __popc(uint32_t bits) { return std::popcount(bits); }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>(((uint64_t{high} << 32) | low) >> (shift % 32));
}

inline uint32_t __ballot_sync(unsigned /*mask*/, bool vote) {
  const auto& all = tilewright::model::exchange({.left = {vote ? 1.0F : 0.0F}});
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= static_cast<uint32_t>(all[lane].left[0]) << lane;
  return votes;
}

inline int __reduce_min_sync(unsigned /*mask*/, int value) {
  const auto& all = tilewright::model::exchange({.left = {std::bit_cast<float>(value)}});
  for (int lane = 0; lane < 32; ++lane) value = std::min(value, std::bit_cast<int>(all[lane].left[0]));
  return value;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace tilewright::model {

/// A race between neighbouring blocks shows in one order or the other.
inline bool blocks_reversed = false;

}  // namespace tilewright::model

namespace tilewright::cuda {

struct LaunchShape {
  dim3 grid, block;
  int shared_bytes = 0;
  bool use_pdl = false;
};

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, const LaunchContext& /*context*/) {
  model::run({shape.grid.x, static_cast<int>(shape.block.x), 32, static_cast<size_t>(shape.shared_bytes),
              model::blocks_reversed},
             [&](ThreadId /*id*/, void* /*shared*/) { kernel(params); });
}

}  // namespace tilewright::cuda

namespace tilewright::ptx {

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}
inline void nanosleep_cycles(uint32_t /*cycles*/) {}
inline void prefetch_l2(const void* /*address*/) {}

template <class T>
T opaque(T value) {
  return value;
}

template <class T>
T& shared_at(uint32_t address) {
  if (address % alignof(T) != 0) throw std::logic_error("a misaligned access to shared memory");
  return *static_cast<T*>(model::shared_at(static_cast<int>(address)));
}

inline void cp_async_16(uint32_t target, const void* source, int bytes) {
  if (!is_aligned(source, kChunkBytes)) throw std::logic_error("a misaligned copy");
  model::start_copy(&shared_at<Chunk>(target), source, bytes, kChunkBytes);
}

template <int Bytes>
void cp_async(uint32_t target, const void* source, bool wanted) {
  if (!is_aligned(source, Bytes)) throw std::logic_error("a misaligned copy");
  model::start_copy(&shared_at<Words<Bytes / 4>>(target), source, wanted ? Bytes : 0, Bytes);
}

inline void cp_async_commit_group() { model::commit_copies(); }

template <int Groups>
void cp_async_wait_group() {
  model::wait_for_copies(Groups);
}

using model::MmaSync;

/// Word i of lane 4g + t has elements 2t and 2t + 1 of row g of matrix i, or of its column g.
inline void ldmatrix_x4_either(Chunk& matrices, bool transposes, uint32_t transposed, uint32_t plain) {
  const auto& all = model::exchange({.left = {static_cast<float>(transposes ? transposed : plain)}});
  const int g = model::lane() / 4;
  matrices = {};
  for (int i = 0; i < 8; ++i) {
    const int along = (model::lane() % 4 * 2) + (i % 2);
    const auto row = static_cast<uint32_t>(all[(i / 2 * 8) + (transposes ? along : g)].left[0]);
    set_element<2>(matrices, i, element_of<2>(shared_at<Chunk>(row), transposes ? g : along));
  }
}

inline uint32_t cvt_rna_tf32(uint32_t bits) {
  return std::isfinite(std::bit_cast<float>(bits)) ? (bits + 0x1000) & ~0x1FFFU : bits;
}

inline uint32_t cvt_bf16x2_f32(float low, float high) { return encode_pair<DType::bf16>(low, high); }

inline uint32_t cvt_satfinite_bf16x2_f32(float low, float high) {
  const float largest = from_bf16(0x7F7F);
  return cvt_bf16x2_f32(std::clamp(low, -largest, largest), std::clamp(high, -largest, largest));
}

inline uint32_t ld_global_if(const void* address, bool wanted, bool wide) {
  uint32_t bits = 0;
  if (wanted) std::memcpy(&bits, address, wide ? 4 : 2);
  return bits;
}

}  // namespace tilewright::ptx
