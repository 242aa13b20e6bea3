// The epilogue. Each warp finishes and stores its own 16 rows of each MMA tile, a subtile at a time, with no barrier.
#pragma once

#include <type_traits>

#include "cuda/gemm/sm90/epilogue/direct_store.cuh"
#include "cuda/gemm/sm90/epilogue/moments.cuh"
#include "cuda/gemm/sm90/epilogue/scale_bias.cuh"
#include "cuda/gemm/sm90/epilogue/store.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tilewright::cuda::sm90 {

/// `ElementOp::apply` is given each value after its scales and bias, and before the activation.
template <Tile T, class ElementOp = Identity>
class WarpEpilogue {
 public:
  /// Each consumer warp calls this, and the first two fetch one descriptor each.
  static TW_DEVICE void prefetch_descriptors(const auto& params, int part) {
    if (part == 0 && params.output.by_tma) ptx::prefetch_tensormap(&params.output.map);
    if (part == 1 && params.output.clipped_tiles > 0) ptx::prefetch_tensormap(&params.output.tile_map);
  }

  /// `shared` is where the last stage ends, and `warp` counts the CTA's consumer warps.
  TW_DEVICE WarpEpilogue(const auto& params, uint32_t shared, int warp)
      : output_(params.output),
        copy_(T.scale_bias_copies() > 1 ? warp / kWarpgroupWarps : 0),
        scale_bias_(params.output, shared + T.scale_bias_offset() + (copy_ * T.scale_bias_bytes())),
        staging_{shared + (warp * T.store_bytes_per_warp())},
        row_in_tile_((warp / kWarpgroupWarps % T.warpgroups_per_tile() * T.mma_tiles_m() * kMmaM) +
                     (warp % kWarpgroupWarps * 16)) {}

  TW_DEVICE void begin(const WorkTile& work) {
    scale_bias_.fetch(work.batch, work.m_begin + row_in_tile_, work.n_begin);
    if constexpr (T.stores_directly()) direct_.begin(output_.epilogue.out, coord_of<Plain>(origin_of(work), 0));
  }

  TW_DEVICE void overlap(int first_named_barrier) {
    store_deferred();
    scale_bias_.share(first_named_barrier + copy_);
  }

  TW_DEVICE void finish(const WorkTile& work, Accumulators<T>& acc, float prescale) {
    scale_bias_.apply(acc, prescale);
    if constexpr (!std::is_same_v<ElementOp, Identity>) {
      transform<ElementOp>(acc);
      // Left to itself, the compiler moves parts of the functor into the stores, and runs out of registers.
      TW_UNROLL
      for (auto& mma_tile : acc) ptx::fence_operand(mma_tile);
    }
    if constexpr (T.writes_moments()) write_moments<T>(output_, work, work.m_begin + row_in_tile_, acc);
    if constexpr (T.stores_directly()) {
      if (output_.fast_store) {
        const MatrixRef& out = output_.epilogue.out;
        out.dtype == DType::bf16 ? direct_.template store<DType::bf16>(out, acc)
                                 : direct_.template store<DType::f16>(out, acc);
        return;
      }
    }
    const Origin origin = origin_of(work);
    if constexpr (Plain::kStoreStages > 0) {
      if (output_.fast_store && is_within_group(origin)) {
        // Packed tiles lack the registers for an unrolled activation, so they have none on this path.
        if constexpr (!T.packed()) apply_cheap_activation(acc);
        output_.epilogue.out.dtype == DType::bf16 ? store_fast<DType::bf16>(origin, acc)
                                                  : store_fast<DType::f16>(origin, acc);
        return;
      }
    }
    TW_NO_UNROLL
    for (int subtile = 0; subtile < kSubtiles; ++subtile) finish_subtile(origin, acc, subtile);
    // Nothing is deferred here, and saying so frees those registers for the loop above.
    TW_UNROLL
    for (int i = 0; i < kDeferred * Plain::kPairs; ++i) deferred_[i / Plain::kPairs][i % Plain::kPairs] = 0;
  }

  /// TMA must have read the staged output before the CTA exits.
  TW_DEVICE void drain() {
    store_deferred();
    if constexpr (Plain::kStoreStages > 0) ptx::tma_store_wait_read<0>();
  }

 private:
  using Plain = EpiSubtile<T, /*Gated=*/false>;
  using Gated = EpiSubtile<T, /*Gated=*/true>;
  using Values = Plain::Values;
  static constexpr int kValues = T.subtile_n() / 2;
  static constexpr int kSubtilesAlongN = T.n / T.subtile_n();
  static constexpr int kSubtiles = T.mma_tiles_m() * kSubtilesAlongN;

  /// Where registers allow, subtiles that find no free store stage stay in them until the next tile is under way.
  static constexpr bool kMayDefer = T.reallocates_registers() && Plain::kStoreStages > 0 &&
                                    T.warpgroups_per_tile() == 2 && T.accumulator_registers() <= 128 &&
                                    (!T.packed() || T.mma_tiles_m() == 1);
  static constexpr int kDeferred =
      T.stores_during_first_k_tile() ? kSubtiles : (kMayDefer ? greater(kSubtiles - Plain::kStoreStages, 0) : 0);

  /// Where the warp's first subtile lies.
  struct Origin {
    int out_batch, m, n_tile;
    int group_end;
  };

  [[nodiscard]] TW_DEVICE Origin origin_of(const WorkTile& work) const {
    return {work.out_batch, work.m_begin + row_in_tile_, work.n_tile,
            T.grouped() ? (T.swap_ab() ? work.n_end : work.m_end) : 0};
  }

  /// TMA would store past the end of a group, into the next one's rows.
  static TW_DEVICE bool is_within_group(Origin origin) {
    return !T.grouped() ||
           (T.swap_ab() ? origin.n_tile + T.n : origin.m + ((T.mma_tiles_m() - 1) * kMmaM) + 16) <= origin.group_end;
  }

  template <class Subtile>
  [[nodiscard]] TW_DEVICE SubtileCoord coord_of(Origin origin, int subtile) const {
    const int m = origin.m + (subtile / kSubtilesAlongN * kMmaM);
    return Subtile::coord(output_, origin.out_batch, m, origin.n_tile, subtile % kSubtilesAlongN * T.subtile_n(),
                          T.grouped() ? origin.group_end : output_.rows);
  }

  template <class Op>
  static TW_DEVICE void transform(Accumulators<T>& acc) {
    TW_UNROLL
    for (int i = 0; i < kSubtiles * kValues; ++i) {
      uint32_t& bits = acc[i / (T.n / 2)][i % (T.n / 2)];
      bits = __float_as_uint(Op::apply(__uint_as_float(bits)));
    }
  }

  TW_DEVICE void apply_cheap_activation(Accumulators<T>& acc) const {
    if (output_.epilogue.activation == Activation::none) return;
    visit(output_.epilogue.activation, [&]<class Op>(Op) {
      if constexpr (Op::kKind == ActivationKind::cheap) transform<Op>(acc);
    });
  }

  /// Registers cannot be indexed, so a subtile that is known only at run time costs a branch.
  static TW_DEVICE void copy_subtile(const Accumulators<T>& acc, int subtile, Values& values) {
    TW_UNROLL
    for (int candidate = 0; candidate < kSubtiles; ++candidate) {
      if (candidate != 0 && candidate != subtile) continue;
      const uint32_t* first = &acc[candidate / kSubtilesAlongN][candidate % kSubtilesAlongN * kValues];
      TW_UNROLL
      for (int i = 0; i < kValues; ++i) values[i] = __uint_as_float(first[i]);
    }
  }

  template <DType Type>
  TW_DEVICE void store_fast(Origin origin, const Accumulators<T>& acc) {
    TW_UNROLL
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      Values values;
      copy_subtile(acc, subtile, values);
      if (subtile < kSubtiles - kDeferred) {
        typename Plain::Pairs pairs;
        Plain::pack(Type, values, pairs);
        Plain::store_by_tma(output_, coord_of<Plain>(origin, subtile), pairs, staging_);
      } else {
        Plain::pack(Type, values, deferred_[subtile - (kSubtiles - kDeferred)]);
      }
    }
    deferred_origin_ = origin;
  }

  TW_DEVICE void store_deferred() {
    if constexpr (kDeferred > 0) {
      if (deferred_origin_.out_batch < 0) return;
      TW_UNROLL
      for (int i = 0; i < kDeferred; ++i) {
        Plain::store_by_tma(output_, coord_of<Plain>(deferred_origin_, kSubtiles - kDeferred + i), deferred_[i],
                            staging_);
      }
      deferred_origin_.out_batch = -1;
    }
  }

  template <class Subtile>
  TW_DEVICE void add_residual_and_store(Origin origin, int subtile, Subtile::Values& values) {
    const SubtileCoord at = coord_of<Subtile>(origin, subtile);
    if (at.rows <= 0 || at.cols <= 0) return;
    if (output_.epilogue.residual.data != nullptr) Subtile::add_residual(output_, at, values);
    Subtile::store(output_, at, values, staging_);
  }

  /// This path takes any activation, residual and output.
  TW_DEVICE void finish_subtile(Origin origin, const Accumulators<T>& acc, int subtile) {
    const Activation activation = output_.epilogue.activation;
    Values values;
    copy_subtile(acc, subtile, values);
    if (!output_.gated) {
      if (activation != Activation::none) visit(activation, ActivateAll<kValues, /*Gates=*/false>{values});
      add_residual_and_store<Plain>(origin, subtile, values);
      return;
    }
    // Of each eight weight rows, a thread holds 2 values in a row if they lie along M, and 4 if they lie along N.
    constexpr int kRun = T.swap_ab() ? 2 : 4;
    typename Gated::Values gate;
    typename Gated::Values up;
    TW_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      gate[i] = values[(i / kRun * 2 * kRun) + (i % kRun)];
      up[i] = values[(i / kRun * 2 * kRun) + (i % kRun) + kRun];
    }
    visit(activation, [&]<class Op>(Op op) {
      if constexpr (Op::kKind == ActivationKind::gated) ActivateAll<kValues / 2>{gate, up}(op);
    });
    add_residual_and_store<Gated>(origin, subtile, gate);
  }

  const OutputParams& output_;
  int copy_;  ///< This warp uses this copy of the scales and biases along N.
  ScaleBias<T> scale_bias_;
  StoreStaging staging_;
  DirectStore<T> direct_;
  int row_in_tile_;
  Origin deferred_origin_{-1, 0, 0, 0};
  Plain::Pairs deferred_[greater(kDeferred, 1)];
};

}  // namespace tilewright::cuda::sm90
