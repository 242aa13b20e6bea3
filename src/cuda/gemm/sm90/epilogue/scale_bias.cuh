// A tile's scales and biases. A thread needs few of those along M, and keeps them in registers. It needs a quarter of
// those along N, so they pass through shared memory.
#pragma once

#include "cuda/gemm/sm90/params.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/epilogue/gating.hpp"

namespace tilewright::cuda::sm90 {

template <Tile T>
class ScaleBias {
 public:
  TW_DEVICE ScaleBias(const OutputParams& output, uint32_t shared)
      : output_(output), epilogue_(output.epilogue), shared_(shared) {}

  /// Starts the loads, and uses none of them: the first k-tile must not wait for memory. `first_m` is the warp's.
  TW_DEVICE void fetch(int batch, int first_m, int first_n) {
    // Overwriting the last tile's values ends their lives, which frees their registers for the epilogue before this.
    for (Entry& entry : along_m_) entry = {};
    for (Entry& entry : along_n_) entry = {};
    if (has_entries<kWeightsAlongM>()) {
      TW_UNROLL
      for (int i = 0; i < kEachAlongM; ++i) {
        const int own = kLanesShareRows ? (2 * i) + static_cast<int>(threadIdx.x % 2) : i;
        const int row = first_m + (own / 2 * kMmaM) + (own % 2 * 8) + static_cast<int>(threadIdx.x % 32 / 4);
        along_m_[i] = fetch_entry<kWeightsAlongM>(batch, row);
      }
    }
    if (has_entries<!kWeightsAlongM>()) {
      TW_UNROLL
      for (int i = 0; i < kEachAlongN; ++i) along_n_[i] = fetch_entry<!kWeightsAlongM>(batch, first_n + own_n(i));
    }
  }

  /// Every thread that shares this copy must call it between `fetch` and `apply`. The first barrier keeps the last
  /// tile's values until all have read them.
  TW_DEVICE void share(int barrier) const {
    if (!has_entries<!kWeightsAlongM>()) return;
    ptx::bar_sync(barrier, kThreads);
    TW_UNROLL
    for (int i = 0; i < kEachAlongN; ++i) {
      const int n = own_n(i);
      if (n >= T.n) continue;
      // One 16-byte load then gives a thread the scales and the biases of its two neighbouring rows of B.
      const uint32_t place = shared_ + (n / 2 * 16) + (n % 2 * 4);
      ptx::shared_at<float>(place) = along_n_[i].scale;
      ptx::shared_at<float>(place + 8) = bias_of(along_n_[i]);
    }
    ptx::bar_sync(barrier, kThreads);
  }

  /// The tokens' scales come first in every tile shape, as in scale_and_bias(), so that all give the same bits.
  TW_DEVICE void apply(Accumulators<T>& acc, float prescale) const {
    if constexpr (kWeightsAlongM) {
      apply_along_n(acc);
      apply_along_m(acc, prescale);
    } else {
      apply_along_m(acc, prescale);
      apply_along_n(acc);
    }
  }

 private:
  static constexpr bool kWeightsAlongM = T.swap_ab();
  static constexpr int kThreads = T.scale_bias_warpgroups() * kWarpgroupThreads;
  static constexpr int kEachAlongN = ceil_div(T.n, kThreads);

  /// Decoding leaves no registers to spare, so there two lanes that have the same two rows keep one entry each.
  static constexpr bool kLanesShareRows = T.packed();
  static constexpr int kEachAlongM = (kLanesShareRows ? 1 : 2) * T.mma_tiles_m();

  /// The bias stays as it was loaded, because widening it would wait for it.
  struct Entry {
    float scale;
    uint32_t bias_bits;
  };

  static TW_DEVICE int own_n(int i) { return (i * kThreads) + static_cast<int>(threadIdx.x % kThreads); }

  /// Packed weights always have scales, and their tokens never do.
  template <bool OfWeights>
  [[nodiscard]] TW_DEVICE bool has_entries() const {
    if constexpr (T.packed()) return OfWeights;
    return OfWeights ? epilogue_.col_scale.data != nullptr || epilogue_.bias.data != nullptr
                     : epilogue_.row_scale.data != nullptr;
  }

  template <class Element>
  static TW_DEVICE Element element(const VectorRef& vector, int batch, int index) {
    return static_cast<const Element*>(vector.data)[(batch * vector.batch_stride) + (index * vector.stride)];
  }

  /// Positions past the edge read the last entry.
  template <bool OfWeights>
  [[nodiscard]] TW_DEVICE Entry fetch_entry(int batch, int index) const {
    if constexpr (!OfWeights) return {element<float>(epilogue_.row_scale, batch, lesser(index, output_.rows - 1)), 0};
    index = output_.gated ? lesser(gating::deinterleave(index, output_.cols), (2 * output_.cols) - 1)
                          : lesser(index, output_.cols - 1);
    Entry entry{1.0F, 0};
    if (epilogue_.col_scale.data != nullptr) entry.scale = element<float>(epilogue_.col_scale, batch, index);
    if (epilogue_.bias.data != nullptr) {
      entry.bias_bits = epilogue_.bias.dtype == DType::f32 ? element<uint32_t>(epilogue_.bias, batch, index)
                                                           : element<uint16_t>(epilogue_.bias, batch, index);
    }
    return entry;
  }

  [[nodiscard]] TW_DEVICE float bias_of(Entry entry) const {
    const DType dtype = epilogue_.bias.dtype;
    const float half = from_f16(entry.bias_bits);
    return dtype == DType::f16 ? half : __uint_as_float(entry.bias_bits << (dtype == DType::bf16 ? 16 : 0));
  }

  template <bool OfWeights>
  static TW_DEVICE void apply_entry(uint32_t& acc, float scale, float bias) {
    const float value = __uint_as_float(acc);
    acc = __float_as_uint(OfWeights ? fused_multiply_add(value, scale, bias) : unfused_multiply(value, scale));
  }

  /// Only packed weights have a prescale, and they lie along M.
  TW_DEVICE void apply_along_m(Accumulators<T>& acc, float prescale) const {
    if (!has_entries<kWeightsAlongM>()) return;
    TW_UNROLL
    for (int row = 0; row < 2 * T.mma_tiles_m(); ++row) {
      const Entry entry = along_m_[kLanesShareRows ? row / 2 : row];
      const auto of_row = [&](float own) { return kLanesShareRows ? __shfl_sync(0xFFFFFFFFU, own, row % 2, 2) : own; };
      const float scale = of_row(entry.scale * prescale);
      const float bias = of_row(bias_of(entry));
      TW_UNROLL
      for (int i = 0; i < T.n / 4; ++i) {
        apply_entry<kWeightsAlongM>(acc[row / 2][(i / 2 * 4) + (row % 2 * 2) + (i % 2)], scale, bias);
      }
    }
  }

  TW_DEVICE void apply_along_n(Accumulators<T>& acc) const {
    if (!has_entries<!kWeightsAlongM>()) return;
    const uint32_t place = shared_ + (threadIdx.x % 4 * 16);
    TW_UNROLL
    for (int j = 0; j < T.n / 8; ++j) {
      const float4 pair = ptx::shared_at<float4>(place + (j * 64));
      TW_UNROLL
      for (int i = 0; i < 4 * T.mma_tiles_m(); ++i) {
        apply_entry<!kWeightsAlongM>(acc[i / 4][(4 * j) + (i % 4)], i % 2 == 0 ? pair.x : pair.y,
                                     i % 2 == 0 ? pair.z : pair.w);
      }
    }
  }

  const OutputParams& output_;
  const EpilogueParams& epilogue_;
  uint32_t shared_;
  Entry along_m_[kEachAlongM] = {};
  Entry along_n_[kEachAlongN] = {};
};

}  // namespace tilewright::cuda::sm90
