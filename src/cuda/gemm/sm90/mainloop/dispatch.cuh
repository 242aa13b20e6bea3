// The consumers' loops over k. A kernel holds one loop for each element type, and picks it once for each tile.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/sm90/dequant/decoders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tilewright::hopper {

/// Stored row `stored` of weights whose halves of `half` rows alternate in eights, as a row of the original.
TW_DEVICE int ungated_row(int stored, int half) {
  return (stored / 16 * 8) + (stored % 8) + (stored % 16 < 8 ? 0 : half);
}

/// `Chores` is work that is hidden behind the multiplications: `midway()` runs once, a few steps in or later, and
/// `issued()` after the last step has begun.
template <Tile T, class MainloopHooks>
class Mainloop {
 public:
  TW_DEVICE Mainloop(const Params& params, const WorkTile& work, Pipeline& pipeline, int first_block,
                     MainloopHooks& hooks)
      : params_(params), work_(work), pipeline_(pipeline), hooks_(hooks), first_block_(first_block) {}

  TW_DEVICE void run(Accumulators<T>& acc) {
    if ((work_.p * T.rows) + (first_block_ * kBlockRows) >= params_.p_extent ||
        work_.q * params_.width >= params_.q_extent) {
      idle(acc);
    } else if constexpr (T.decodes()) {
      params_.type == DType::bf16 ? run_packed<DType::bf16>(acc) : run_packed<DType::f16>(acc);
    } else if constexpr (T.promotes() && T.rows == 128 && T.width == 128) {
      mainloop_fp8_2stage(acc);
    } else if constexpr (T.promotes()) {
      promoted(acc);
    } else if (params_.type == DType::bf16) {
      dispatch_16bit<DType::bf16>(acc);
    } else if (params_.type == DType::i8) {
      at_width<DType::i8>(acc);
    } else if (params_.type == DType::f16) {
      dispatch_16bit<DType::f16>(acc);
    } else if (params_.type == DType::e4m3) {
      mainloop_ss<DType::e4m3>(acc);
    } else {
      mainloop_ss<DType::f32>(acc);
    }
  }

 private:
  static constexpr int kChoreStep = 3;

  template <DType Type>
  TW_DEVICE void dispatch_16bit(Accumulators<T>& acc) {
    if constexpr (T.width % 64 == 0) {
      if (params_.loads[1].transposed) {
        params_.loads[0].transposed ? mainloop_ss<Type, T.width, true, true>(acc)
                                    : mainloop_ss<Type, T.width, false, true>(acc);
        return;
      }
    }
    params_.loads[0].transposed ? mainloop_ss<Type, T.width, true>(acc) : at_width<Type>(acc);
  }

  /// A binary search, since every branch that is taken may miss the instruction cache.
  template <DType Type, int Least = round_up(T.narrowest(), width_step(Type)), int Most = T.width>
  TW_DEVICE void at_width(Accumulators<T>& acc) {
    if constexpr (Least == Most) {
      mainloop_ss<Type, Most>(acc);
    } else {
      constexpr int kMiddle = (Least + Most) / 2 / width_step(Type) * width_step(Type);
      params_.width > kMiddle ? at_width<Type, kMiddle + width_step(Type), Most>(acc)
                              : at_width<Type, Least, kMiddle>(acc);
    }
  }

  template <DType Type>
  TW_DEVICE void run_packed(Accumulators<T>& acc) {
    if (params_.format == WeightFormat::fp8) {
      mainloop_rs_dequant<WeightFormat::fp8, Type>(acc);
    } else if (T.promotes() || params_.format == WeightFormat::int8) {
      mainloop_rs_dequant<WeightFormat::int8, Type>(acc);
    } else if (Type == DType::f16 || params_.format == WeightFormat::nvfp4) {
      mainloop_rs_dequant<WeightFormat::nvfp4, Type>(acc);
    } else {
      mainloop_rs_dequant<WeightFormat::mxfp4, DType::bf16>(acc);
    }
  }

  [[nodiscard]] TW_DEVICE uint32_t q_tile() const { return ptx::make_smem_desc(pipeline_.data()); }
  template <int Width = T.width>
  [[nodiscard]] TW_DEVICE uint32_t p_tile(int block) const {
    return q_tile() + (((Width * kRowBytes) + ((first_block_ + block) * kBlockBytes)) / 16);
  }
  static TW_DEVICE constexpr int slice_offset(int slice, bool transposed) { return slice * (transposed ? 128 : 2); }

  TW_DEVICE void do_chores_at(int step) {
    if (step == lesser(kChoreStep, work_.steps - 1)) hooks_.on_overlap_point();
  }

  static TW_DEVICE void pin(Accumulators<T>& acc) {
    TW_UNROLL
    for (auto& block : acc) ptx::fence_operand(block);
  }

  /// Both operands come from shared memory. One step stays in flight while the next is issued.
  template <DType Type, int Width = T.width, bool TransposeP = false, bool TransposeQ = false>
  TW_DEVICE void mainloop_ss(Accumulators<T>& acc) {
    int previous = 0;
    int step = 0;
    TW_NO_UNROLL
    do {
      pipeline_.consumer_wait();
      ptx::wgmma_fence();
      TW_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        TW_UNROLL
        for (int block = 0; block < T.blocks(); ++block) {
          ptx::wgmma<Type, TransposeP, TransposeQ>(reinterpret_cast<uint32_t (&)[Width / 2]>(acc[block]),
                                                   p_tile<Width>(block) + slice_offset(slice, TransposeP),
                                                   q_tile() + slice_offset(slice, TransposeQ), slice > 0 || step > 0);
        }
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      pipeline_.release(previous, step > 0);
      do_chores_at(step);
      previous = pipeline_.stage();
      pipeline_.advance();
    } while (++step < work_.steps);
    hooks_.on_last_mma_issued();
    ptx::wgmma_wait_group<0>();
    pin(acc);
    pipeline_.release(previous);
  }

  static TW_DEVICE void clear(Accumulators<T>& acc) {
    TW_UNROLL
    for (auto& block : acc) {
      TW_UNROLL
      for (uint32_t& sum : block) sum = 0;
    }
  }

  /// Past the edge there is nothing to multiply, and large products are limited by power. The ring must still turn.
  TW_DEVICE void idle(Accumulators<T>& acc) {
    TW_NO_UNROLL
    for (int step = 0; step < work_.steps; ++step, pipeline_.advance()) {
      pipeline_.consumer_wait();
      __syncwarp();
      pipeline_.release(pipeline_.stage());
      do_chores_at(step);
    }
    hooks_.on_last_mma_issued();
    clear(acc);
  }

  using Products = uint32_t[T.width / 2];

  /// FP8 tensor cores keep about 14 bits of a sum, so each step starts afresh and is added in fp32.
  TW_DEVICE void start_products(Products& products, int block) const {
    ptx::fence_operand(products);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::wgmma<DType::e4m3>(products, p_tile(block) + (slice * 2), q_tile() + (slice * 2), slice > 0);
    }
    ptx::wgmma_commit_group();
  }

  static TW_DEVICE void add(Products& acc, Products& products) {
    ptx::fence_operand(products);
    TW_UNROLL
    for (int i = 0; i < T.width / 2; ++i)
      acc[i] = __float_as_uint(__uint_as_float(acc[i]) + __uint_as_float(products[i]));
  }

  /// The other consumer multiplies while this one adds.
  TW_DEVICE void promoted(Accumulators<T>& acc) {
    clear(acc);
    Products products;
    int step = 0;
    TW_NO_UNROLL
    do {
      pipeline_.consumer_wait();
      TW_UNROLL
      for (int block = 0; block < T.blocks(); ++block) {
        start_products(products, block);
        ptx::wgmma_wait_group<0>();
        if (block == T.blocks() - 1) pipeline_.release(pipeline_.stage());
        add(acc[block], products);
      }
      pipeline_.advance();
    } while (++step < work_.steps);
    hooks_.on_overlap_point();
  }

  /// With registers for two sets of products, one is added while the other is multiplied.
  TW_DEVICE void mainloop_fp8_2stage(Accumulators<T>& acc) {
    clear(acc);
    Products even;
    Products odd;
    int previous = 0;
    const auto start = [&](Products& products) {
      pipeline_.consumer_wait();
      start_products(products, 0);
      const int finished = previous;
      previous = pipeline_.stage();
      pipeline_.advance();
      return finished;
    };
    const auto turn = [&](Products& next, Products& last) {
      const int stage = start(next);
      ptx::wgmma_wait_group<1>();
      pipeline_.release(stage);
      add(acc[0], last);
    };
    int left = work_.steps;
    TW_NO_UNROLL
    for (; left >= 4; left -= 4) {
      start(even);
      turn(odd, even);
      turn(even, odd);
      turn(odd, even);
      ptx::wgmma_wait_group<0>();
      pipeline_.release(previous);
      add(acc[0], odd);
    }
    TW_NO_UNROLL
    for (; left > 0; --left) {
      start(even);
      ptx::wgmma_wait_group<0>();
      pipeline_.release(previous);
      add(acc[0], even);
    }
    hooks_.on_overlap_point();
  }

  /// The scales of this thread's row `row` (0 or 1) along k. Rows past the edge read the last row's.
  [[nodiscard]] TW_DEVICE const float* block_scales_of(int row) const {
    const int thread = static_cast<int>(threadIdx.x % kWarpgroup);
    int index = (work_.p * T.rows) + (first_block_ * kBlockRows) + (thread / 32 * 16) + (thread % 32 / 4) + (row * 8);
    int rows = params_.output.cols;
    if (params_.output.epilogue.activation == Activation::swiglu) {
      index = ungated_row(index, rows);
      rows *= 2;
    }
    return params_.block_scales.data + (int64_t{lesser(index, rows - 1) / kScaleBlock} * params_.block_scales.pitch);
  }

  /// Packed weights go in two halves a step, each decoded while the other multiplies. Nothing stays in flight from one
  /// step to the next: ptxas would reserve those registers separately for every format's loop.
  template <WeightFormat Format, DType Type>
  TW_DEVICE void mainloop_rs_dequant(Accumulators<T>& acc) {
    Accumulators<T> products;  // with block scales only
    Accumulators<T>& target = T.promotes() ? products : acc;
    const float* scale_rows[2] = {};
    if constexpr (T.promotes()) {
      clear(acc);
      for (int row = 0; row < 2; ++row) scale_rows[row] = block_scales_of(row);
    }
    PackedStep<T, Format, Type> weights(first_block_);
    pipeline_.consumer_wait();
    weights.read(pipeline_.data());
    weights.decode(0);
    int step = 0;
    TW_NO_UNROLL
    do {
      float scales[2] = {};
      if constexpr (T.promotes()) {
        for (int row = 0; row < 2; ++row) scales[row] = scale_rows[row][(work_.first_step + step) * T.depth() / 2];
      }
      weights.multiply(0, target, q_tile(), !T.promotes() && step > 0);
      weights.decode(1);
      weights.multiply(1, target, q_tile(), true);
      const int stage = pipeline_.stage();
      pipeline_.advance();
      ptx::wgmma_wait_group<1>();
      if (step + 1 < work_.steps) {
        pipeline_.consumer_wait();
        weights.read(pipeline_.data());
        weights.decode(0);
      }
      ptx::wgmma_wait_group<0>();
      pin(target);
      pipeline_.release(stage);
      if constexpr (T.promotes()) {
        TW_UNROLL
        for (int i = 0; i < T.width / 2; ++i) {
          acc[0][i] =
              __float_as_uint(fmaf(__uint_as_float(products[0][i]), scales[i / 2 % 2], __uint_as_float(acc[0][i])));
        }
      }
      do_chores_at(step);
    } while (++step < work_.steps);
  }

  const Params& params_;
  const WorkTile& work_;
  Pipeline& pipeline_;
  MainloopHooks& hooks_;
  int first_block_;
};

}  // namespace tilewright::hopper
