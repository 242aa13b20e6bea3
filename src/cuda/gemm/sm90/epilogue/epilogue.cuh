// The Hopper epilogue. Each warp finishes and stores its own 16 rows of P, a chunk of Q at a time.
#pragma once

#include "cuda/gemm/sm90/epilogue/scale_bias.cuh"
#include "cuda/gemm/sm90/epilogue/store.cuh"

namespace tilewright::hopper {

template <Tile T>
class Epilogue {
 public:
  /// `shared` is where the ring ends. `warp` counts the block's consumer warps.
  TW_DEVICE Epilogue(const Params& params, uint32_t shared, int warp)
      : params_(params),
        output_(params.output),
        terms_(params.output, shared + T.terms_offset() + (T.terms_copy(warp / 4) * T.terms_bytes())),
        staging_(shared + (warp * T.staging_bytes())),
        row_in_tile_((warp / 4 % T.warpgroups_per_tile() * T.blocks() * kBlockRows) + (warp % 4 * 16)) {}

  TW_DEVICE void begin(const WorkTile& work) {
    terms_.fetch(work.batch, (work.p * T.rows) + row_in_tile_, work.q * params_.width);
  }

  /// Runs while the tensor cores are busy.
  TW_DEVICE void on_overlap_point(int team_barrier) {
    store_held();
    terms_.share(team_barrier);
  }

  TW_DEVICE void finish(const WorkTile& work, Accumulators<T>& acc) {
    if (!T.decodes() && !T.promotes() && params_.type == DType::i8) {
      TW_UNROLL
      for (int i = 0; i < kChunks * kValues; ++i) {
        uint32_t& sum = acc[i / (T.width / 2)][i % (T.width / 2)];
        sum = __float_as_uint(static_cast<float>(static_cast<int>(sum)));
      }
    }
    terms_.apply(acc);
    const Origin origin{work.plane, (work.p * T.rows) + row_in_tile_, work.q};
    if constexpr (Plain::kSlabs > 0) {
      if (output_.fast_store) {
        if constexpr (!T.decodes()) activate_sums(acc);
        output_.epilogue.out.dtype == DType::bf16 ? finish_lean<DType::bf16>(origin, acc)
                                                  : finish_lean<DType::f16>(origin, acc);
        return;
      }
    }
    TW_NO_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) finish_any(origin, acc, chunk);
    // Nothing is held, and saying so frees those registers for the loop above.
    TW_UNROLL
    for (int i = 0; i < kHeld * Plain::kPairs; ++i) held_[i / Plain::kPairs][i % Plain::kPairs] = 0;
  }

  TW_DEVICE void end() {
    store_held();
    if constexpr (Plain::kSlabs > 0) ptx::tma_store_wait_read<0>();
  }

 private:
  using Plain = EpiSubtile<T, false>;
  using Gated = EpiSubtile<T, true>;
  using Values = Plain::Values;
  static constexpr int kValues = T.chunk() / 2;
  static constexpr int kChunksAcross = T.width / T.chunk();
  static constexpr int kChunks = T.blocks() * kChunksAcross;
  /// Chunks that find no free slab wait in registers until the next tile is under way, where registers allow.
  static constexpr int kHeld = T.trades_registers() && T.warpgroups_per_tile() == 2 && T.sum_registers() <= 128
                                   ? greater(kChunks - Plain::kSlabs, 0)
                                   : 0;

  struct Origin {
    int plane, p, q_tile;
  };

  template <class Kind>
  [[nodiscard]] TW_DEVICE SubtileCoord corner(Origin origin, int chunk) const {
    return Kind::corner(output_, origin.plane, origin.p + (chunk / kChunksAcross * kBlockRows), origin.q_tile,
                        chunk % kChunksAcross * T.chunk());
  }

  /// Registers cannot be indexed, so a `chunk` that is known only at run time costs a branch.
  static TW_DEVICE void copy_chunk(const Accumulators<T>& acc, int chunk, Values& values) {
    TW_UNROLL
    for (int candidate = 0; candidate < kChunks; ++candidate) {
      if (candidate != 0 && candidate != chunk) continue;
      TW_UNROLL
      for (int i = 0; i < kValues; ++i) {
        values[i] = __uint_as_float(acc[candidate / kChunksAcross][(candidate % kChunksAcross * kValues) + i]);
      }
    }
  }

  /// For the activations that are short enough to repeat for every sum. Packed tiles lack the registers.
  TW_DEVICE void activate_sums(Accumulators<T>& acc) const {
    const Activation activation = output_.epilogue.activation;
    if (activation == Activation::none) return;
    const SigmoidTerms terms = sigmoid_terms(activation);
    const auto apply = [&](auto function) {
      TW_UNROLL
      for (int i = 0; i < kChunks * kValues; ++i) {
        uint32_t& sum = acc[i / (T.width / 2)][i % (T.width / 2)];
        sum = __float_as_uint(function(__uint_as_float(sum)));
      }
    };
    activation == Activation::relu ? apply([](float x) { return relu(x); })
                                   : apply([&](float x) { return sigmoid_weighted(x, terms); });
  }

  template <DType Type>
  TW_DEVICE void finish_lean(Origin origin, const Accumulators<T>& acc) {
    TW_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Values values;
      copy_chunk(acc, chunk, values);
      if (chunk < kChunks - kHeld) {
        typename Plain::Pairs pairs;
        Plain::pack(Type, values, pairs);
        Plain::store_by_tma(output_, corner<Plain>(origin, chunk), pairs, staging_, turn_);
      } else {
        Plain::pack(Type, values, held_[chunk - (kChunks - kHeld)]);
      }
    }
    held_at_ = origin;
  }

  TW_DEVICE void store_held() {
    if constexpr (kHeld > 0) {
      if (held_at_.plane < 0) return;
      TW_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        Plain::store_by_tma(output_, corner<Plain>(held_at_, kChunks - kHeld + i), held_[i], staging_, turn_);
      }
      held_at_.plane = -1;
    }
  }

  TW_DEVICE void activate_all(Values& values) const {
    const Activation activation = output_.epilogue.activation;
    if (activation == Activation::relu) {
      TW_UNROLL
      for (float& value : values) value = relu(value);
    } else if (activation == Activation::gelu) {
      TW_UNROLL
      for (float& value : values) value = gelu(value);
    } else if (activation != Activation::none) {
      const SigmoidTerms terms = sigmoid_terms(activation);
      TW_UNROLL
      for (float& value : values) value = sigmoid_weighted(value, terms);
    }
  }

  template <class Kind>
  TW_DEVICE void deliver(SubtileCoord at, Kind::Values& values) {
    if (at.rows <= 0 || at.cols <= 0) return;
    if (output_.epilogue.residual.data != nullptr) Kind::add_residual(output_, at, values);
    Kind::store(output_, at, values, staging_, turn_);
  }

  TW_DEVICE void finish_any(Origin origin, const Accumulators<T>& acc, int chunk) {
    Values values;
    copy_chunk(acc, chunk, values);
    if (output_.epilogue.activation != Activation::swiglu) {
      activate_all(values);
      deliver<Plain>(corner<Plain>(origin, chunk), values);
      return;
    }
    // Gate and up rows alternate in eights, which is every 2 values along P and every 4 along Q.
    constexpr int kVec = T.swapped() ? 2 : 4;
    typename Gated::Values products;
    TW_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const int gate = (i / kVec * 2 * kVec) + (i % kVec);
      products[i] = __fmul_rn(silu(values[gate]), values[gate + kVec]);
    }
    deliver<Gated>(corner<Gated>(origin, chunk), products);
  }

  const Params& params_;
  const OutputParams& output_;
  ScaleBias<T> terms_;
  uint32_t staging_;
  int row_in_tile_;
  uint32_t turn_ = 0;
  Origin held_at_{-1, 0, 0};
  Plain::Pairs held_[greater(kHeld, 1)];
};

}  // namespace tilewright::hopper
