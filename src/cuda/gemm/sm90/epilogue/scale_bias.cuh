// A tile's scales and biases. Those along P stay in registers, and those along Q pass through shared memory.
#pragma once

#include "cuda/gemm/sm90/mainloop/dispatch.cuh"

namespace tilewright::hopper {

template <Tile T>
class ScaleBias {
 public:
  TW_DEVICE ScaleBias(const OutputParams& output, uint32_t shared)
      : output_(output), epilogue_(output.epilogue), shared_(shared) {}

  /// Starts the loads, and uses none of them: the first step must not wait for memory.
  TW_DEVICE void fetch(int batch, int first_p, int first_q) {
    for (Term& term : along_p_) term = {};  // ends the old values' lives
    for (Term& term : along_q_) term = {};
    if (has_p_terms()) {
      TW_UNROLL
      for (int i = 0; i < 2 * T.blocks(); ++i) {
        const int p = first_p + (i / 2 * kBlockRows) + (i % 2 * 8) + static_cast<int>(threadIdx.x % 32 / 4);
        along_p_[i] = fetch_term<T.swapped()>(batch, p);
      }
    }
    if (has_q_terms()) {
      TW_UNROLL
      for (int i = 0; i < kQEach; ++i) along_q_[i] = fetch_term<!T.swapped()>(batch, first_q + q_index(i));
    }
  }

  /// Every thread of the team must call this between `fetch` and `apply`.
  TW_DEVICE void share(int barrier) const {
    if (!has_q_terms()) return;
    ptx::bar_sync(barrier, kTeam);
    TW_UNROLL
    for (int i = 0; i < kQEach; ++i) {
      const int q = q_index(i);
      if (q >= T.width) continue;
      const uint32_t place = shared_ + (q / 2 * 16) + (q % 2 * 4);
      ptx::shared_at<float>(place) = along_q_[i].scale;
      ptx::shared_at<float>(place + 8) = bias_of(along_q_[i]);
    }
    ptx::bar_sync(barrier, kTeam);
  }

  /// Every tile shape rounds in the order of scale_and_bias(), so that all give the same bits.
  TW_DEVICE void apply(Accumulators<T>& acc) const {
    if constexpr (T.swapped()) {
      apply_q(acc);
      apply_p(acc);
    } else {
      apply_p(acc);
      apply_q(acc);
    }
  }

 private:
  static constexpr int kTeam = T.terms_team() * kWarpgroup;
  static constexpr int kQEach = ceil_div(T.width, kTeam);

  struct Term {
    float scale;
    uint32_t bias_bits;
  };

  static TW_DEVICE int q_index(int i) { return (i * kTeam) + static_cast<int>(threadIdx.x % kTeam); }

  [[nodiscard]] TW_DEVICE bool has_token_terms() const { return !T.decodes() && epilogue_.row_scale.data != nullptr; }
  [[nodiscard]] TW_DEVICE bool has_weight_terms() const {
    return T.decodes() || epilogue_.col_scale.data != nullptr || epilogue_.bias.data != nullptr;
  }
  [[nodiscard]] TW_DEVICE bool has_p_terms() const { return T.swapped() ? has_weight_terms() : has_token_terms(); }
  [[nodiscard]] TW_DEVICE bool has_q_terms() const { return T.swapped() ? has_token_terms() : has_weight_terms(); }

  template <class Element>
  static TW_DEVICE Element element(const VectorRef& vector, int batch, int index) {
    return static_cast<const Element*>(vector.data)[(batch * vector.batch_stride) + (index * vector.stride)];
  }

  /// Positions past the edge read the last term.
  template <bool OfWeights>
  [[nodiscard]] TW_DEVICE Term fetch_term(int batch, int index) const {
    if constexpr (!OfWeights) return {element<float>(epilogue_.row_scale, batch, lesser(index, output_.rows - 1)), 0};
    const bool gated = epilogue_.activation == Activation::swiglu;
    index = gated ? lesser(ungated_row(index, output_.cols), (2 * output_.cols) - 1) : lesser(index, output_.cols - 1);
    Term term{1.0F, 0};
    if (epilogue_.col_scale.data != nullptr) term.scale = element<float>(epilogue_.col_scale, batch, index);
    if (epilogue_.bias.data != nullptr) {
      term.bias_bits = epilogue_.bias.dtype == DType::f32 ? element<uint32_t>(epilogue_.bias, batch, index)
                                                          : element<uint16_t>(epilogue_.bias, batch, index);
    }
    return term;
  }

  [[nodiscard]] TW_DEVICE float bias_of(Term term) const {
    if (epilogue_.bias.dtype == DType::f32) return __uint_as_float(term.bias_bits);
    return epilogue_.bias.dtype == DType::bf16 ? from_bf16(term.bias_bits) : from_f16(term.bias_bits);
  }

  template <bool OfWeights>
  static TW_DEVICE void apply_term(uint32_t& sum, float scale, float bias) {
    const float value = __uint_as_float(sum);
    sum = __float_as_uint(OfWeights ? fmaf(value, scale, bias) : __fmul_rn(value, scale));
  }

  TW_DEVICE void apply_p(Accumulators<T>& acc) const {
    if (!has_p_terms()) return;
    TW_UNROLL
    for (int row = 0; row < 2 * T.blocks(); ++row) {
      const float scale = T.decodes() ? along_p_[row].scale * output_.unit : along_p_[row].scale;
      const float bias = bias_of(along_p_[row]);
      TW_UNROLL
      for (int i = 0; i < T.width / 4; ++i) {
        apply_term<T.swapped()>(acc[row / 2][(i / 2 * 4) + (row % 2 * 2) + (i % 2)], scale, bias);
      }
    }
  }

  TW_DEVICE void apply_q(Accumulators<T>& acc) const {
    if (!has_q_terms()) return;
    const uint32_t place = shared_ + (threadIdx.x % 4 * 16);
    TW_UNROLL
    for (int j = 0; j < T.width / 8; ++j) {
      const float4 pair = ptx::shared_at<float4>(place + (j * 64));
      TW_UNROLL
      for (int i = 0; i < 4 * T.blocks(); ++i) {
        apply_term<!T.swapped()>(acc[i / 4][(4 * j) + (i % 4)], i % 2 == 0 ? pair.x : pair.y,
                                 i % 2 == 0 ? pair.z : pair.w);
      }
    }
  }

  const OutputParams& output_;
  const EpilogueParams& epilogue_;
  uint32_t shared_;
  Term along_p_[2 * T.blocks()] = {};
  Term along_q_[kQEach] = {};
};

}  // namespace tilewright::hopper
