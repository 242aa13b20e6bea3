// The consumers' loops over k. A kernel holds one loop for each element type, and picks it once for each tile.
#pragma once

#include "cuda/hopper/decode.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tilewright::hopper {

/// Stored row `stored` of weights whose halves of `half` rows alternate in eights, as a row of the original.
TW_DEVICE int ungated_row(int stored, int half) {
  return (stored / 16 * 8) + (stored % 8) + (stored % 16 < 8 ? 0 : half);
}

/// `Chores` is work that is hidden behind the multiplications: `midway()` runs once, a few steps in or later, and
/// `issued()` after the last step has begun.
template <Tile T, class Chores>
class Multiplier {
 public:
  TW_DEVICE Multiplier(const Params& params, const Work& work, Ring& ring, int first_block, Chores& chores)
      : params_(params), work_(work), ring_(ring), chores_(chores), first_block_(first_block) {}

  TW_DEVICE void run(Sums<T>& sums) {
    if ((work_.p * T.rows) + (first_block_ * kBlockRows) >= params_.p_extent ||
        work_.q * params_.width >= params_.q_extent) {
      idle(sums);
    } else if constexpr (T.decodes()) {
      params_.type == DType::bf16 ? run_packed<DType::bf16>(sums) : run_packed<DType::f16>(sums);
    } else if constexpr (T.promotes() && T.rows == 128 && T.width == 128) {
      promoted_in_turns(sums);
    } else if constexpr (T.promotes()) {
      promoted(sums);
    } else if (params_.type == DType::bf16) {
      run_halves<DType::bf16>(sums);
    } else if (params_.type == DType::i8) {
      at_width<DType::i8>(sums);
    } else if (params_.type == DType::f16) {
      run_halves<DType::f16>(sums);
    } else if (params_.type == DType::e4m3) {
      from_shared<DType::e4m3>(sums);
    } else {
      from_shared<DType::f32>(sums);
    }
  }

 private:
  static constexpr int kChoreStep = 3;

  template <DType Type>
  TW_DEVICE void run_halves(Sums<T>& sums) {
    if constexpr (T.width % 64 == 0) {
      if (params_.loads[1].transposed) {
        params_.loads[0].transposed ? from_shared<Type, T.width, true, true>(sums)
                                    : from_shared<Type, T.width, false, true>(sums);
        return;
      }
    }
    params_.loads[0].transposed ? from_shared<Type, T.width, true>(sums) : at_width<Type>(sums);
  }

  /// A binary search, since every branch that is taken may miss the instruction cache.
  template <DType Type, int Least = round_up(T.narrowest(), width_step(Type)), int Most = T.width>
  TW_DEVICE void at_width(Sums<T>& sums) {
    if constexpr (Least == Most) {
      from_shared<Type, Most>(sums);
    } else {
      constexpr int kMiddle = (Least + Most) / 2 / width_step(Type) * width_step(Type);
      params_.width > kMiddle ? at_width<Type, kMiddle + width_step(Type), Most>(sums)
                              : at_width<Type, Least, kMiddle>(sums);
    }
  }

  template <DType Type>
  TW_DEVICE void run_packed(Sums<T>& sums) {
    if (params_.format == WeightFormat::fp8) {
      decoded<WeightFormat::fp8, Type>(sums);
    } else if (T.promotes() || params_.format == WeightFormat::int8) {
      decoded<WeightFormat::int8, Type>(sums);
    } else if (Type == DType::f16 || params_.format == WeightFormat::nvfp4) {
      decoded<WeightFormat::nvfp4, Type>(sums);
    } else {
      decoded<WeightFormat::mxfp4, DType::bf16>(sums);
    }
  }

  [[nodiscard]] TW_DEVICE uint32_t q_tile() const { return ptx::describe_tile(ring_.data()); }
  template <int Width = T.width>
  [[nodiscard]] TW_DEVICE uint32_t p_tile(int block) const {
    return q_tile() + (((Width * kRowBytes) + ((first_block_ + block) * kBlockBytes)) / 16);
  }
  static TW_DEVICE constexpr int slice_offset(int slice, bool transposed) { return slice * (transposed ? 128 : 2); }

  TW_DEVICE void do_chores_at(int step) {
    if (step == lesser(kChoreStep, work_.steps - 1)) chores_.midway();
  }

  static TW_DEVICE void pin(Sums<T>& sums) {
    TW_UNROLL
    for (auto& block : sums) ptx::pin(block);
  }

  /// Both operands come from shared memory. One step stays in flight while the next is issued.
  template <DType Type, int Width = T.width, bool TransposeP = false, bool TransposeQ = false>
  TW_DEVICE void from_shared(Sums<T>& sums) {
    int previous = 0;
    int step = 0;
    TW_NO_UNROLL
    do {
      ring_.wait_until_full();
      ptx::begin_wgmma();
      TW_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        TW_UNROLL
        for (int block = 0; block < T.blocks(); ++block) {
          ptx::wgmma<Type, TransposeP, TransposeQ>(reinterpret_cast<uint32_t (&)[Width / 2]>(sums[block]),
                                                   p_tile<Width>(block) + slice_offset(slice, TransposeP),
                                                   q_tile() + slice_offset(slice, TransposeQ), slice > 0 || step > 0);
        }
      }
      ptx::commit_wgmma();
      ptx::wait_for_wgmma<1>();
      ring_.release(previous, step > 0);
      do_chores_at(step);
      previous = ring_.stage();
      ring_.advance();
    } while (++step < work_.steps);
    chores_.issued();
    ptx::wait_for_wgmma<0>();
    pin(sums);
    ring_.release(previous);
  }

  static TW_DEVICE void clear(Sums<T>& sums) {
    TW_UNROLL
    for (auto& block : sums) {
      TW_UNROLL
      for (uint32_t& sum : block) sum = 0;
    }
  }

  /// Past the edge there is nothing to multiply, and large products are limited by power. The ring must still turn.
  TW_DEVICE void idle(Sums<T>& sums) {
    TW_NO_UNROLL
    for (int step = 0; step < work_.steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      __syncwarp();
      ring_.release(ring_.stage());
      do_chores_at(step);
    }
    chores_.issued();
    clear(sums);
  }

  using Products = uint32_t[T.width / 2];

  /// FP8 tensor cores keep about 14 bits of a sum, so each step starts afresh and is added in fp32.
  TW_DEVICE void start_products(Products& products, int block) const {
    ptx::pin(products);
    ptx::begin_wgmma();
    TW_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::wgmma<DType::e4m3>(products, p_tile(block) + (slice * 2), q_tile() + (slice * 2), slice > 0);
    }
    ptx::commit_wgmma();
  }

  static TW_DEVICE void add(Products& sums, Products& products) {
    ptx::pin(products);
    TW_UNROLL
    for (int i = 0; i < T.width / 2; ++i)
      sums[i] = __float_as_uint(__uint_as_float(sums[i]) + __uint_as_float(products[i]));
  }

  /// The other consumer multiplies while this one adds.
  TW_DEVICE void promoted(Sums<T>& sums) {
    clear(sums);
    Products products;
    int step = 0;
    TW_NO_UNROLL
    do {
      ring_.wait_until_full();
      TW_UNROLL
      for (int block = 0; block < T.blocks(); ++block) {
        start_products(products, block);
        ptx::wait_for_wgmma<0>();
        if (block == T.blocks() - 1) ring_.release(ring_.stage());
        add(sums[block], products);
      }
      ring_.advance();
    } while (++step < work_.steps);
    chores_.midway();
  }

  /// With registers for two sets of products, one is added while the other is multiplied.
  TW_DEVICE void promoted_in_turns(Sums<T>& sums) {
    clear(sums);
    Products even;
    Products odd;
    int previous = 0;
    const auto start = [&](Products& products) {
      ring_.wait_until_full();
      start_products(products, 0);
      const int finished = previous;
      previous = ring_.stage();
      ring_.advance();
      return finished;
    };
    const auto turn = [&](Products& next, Products& last) {
      const int stage = start(next);
      ptx::wait_for_wgmma<1>();
      ring_.release(stage);
      add(sums[0], last);
    };
    int left = work_.steps;
    TW_NO_UNROLL
    for (; left >= 4; left -= 4) {
      start(even);
      turn(odd, even);
      turn(even, odd);
      turn(odd, even);
      ptx::wait_for_wgmma<0>();
      ring_.release(previous);
      add(sums[0], odd);
    }
    TW_NO_UNROLL
    for (; left > 0; --left) {
      start(even);
      ptx::wait_for_wgmma<0>();
      ring_.release(previous);
      add(sums[0], even);
    }
    chores_.midway();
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
  TW_DEVICE void decoded(Sums<T>& sums) {
    Sums<T> products;  // with block scales only
    Sums<T>& target = T.promotes() ? products : sums;
    const float* scale_rows[2] = {};
    if constexpr (T.promotes()) {
      clear(sums);
      for (int row = 0; row < 2; ++row) scale_rows[row] = block_scales_of(row);
    }
    PackedStep<T, Format, Type> weights(first_block_);
    ring_.wait_until_full();
    weights.read(ring_.data());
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
      const int stage = ring_.stage();
      ring_.advance();
      ptx::wait_for_wgmma<1>();
      if (step + 1 < work_.steps) {
        ring_.wait_until_full();
        weights.read(ring_.data());
        weights.decode(0);
      }
      ptx::wait_for_wgmma<0>();
      pin(target);
      ring_.release(stage);
      if constexpr (T.promotes()) {
        TW_UNROLL
        for (int i = 0; i < T.width / 2; ++i) {
          sums[0][i] =
              __float_as_uint(fmaf(__uint_as_float(products[0][i]), scales[i / 2 % 2], __uint_as_float(sums[0][i])));
        }
      }
      do_chores_at(step);
    } while (++step < work_.steps);
  }

  const Params& params_;
  const Work& work_;
  Ring& ring_;
  Chores& chores_;
  int first_block_;
};

}  // namespace tilewright::hopper
