// The `pingpong` GEMM body. Each SIMD hosts a wave of each group; one multiplies while the other moves data.
//
// Phase p reads half p + 1 into registers, refills the slot of half p - lag, waits for its copies of half p + 2, and
// multiplies one quadrant. So a half is read one barrier or more after every wave has waited for it, and is
// overwritten one barrier or more after every wave has read it. Halves past the end of k are zeros.
#pragma once

#include <type_traits>

#include "kernels/gemm/pingpong/fragments_loader.hpp"
#include "kernels/gemm/pingpong/quadrants.hpp"

namespace tilewright::pingpong {

/// A kernel author may give `body` any struct with these members.
template <class GpuType, class MmaOp, TileShape Size, DType Input, GemmSource Source = GemmSource::dense,
          WeightLayout Layout = WeightLayout::rows, class EpilogueType = StockEpilogue>
struct Parts {
  using Gpu = GpuType;
  using Op = MmaOp;
  using Tile = pingpong::Tile<Gpu, Size>;
  using Epilogue = EpilogueType;
  static constexpr bool kHasBlockScales = Source == GemmSource::block_scaled;

  static constexpr bool kCopiesAsynchronously = Gpu::kCopiesAsynchronously && Input == Op::kOperand && !Op::kFnuz;

  /// A second main loop, with no bounds tests, pays only where loading takes little else.
  static constexpr bool kHasUnboundedPath = Source == GemmSource::dense && Input == Op::kOperand;

  template <class From>
  using Loader = std::conditional_t<kCopiesAsynchronously, AsyncLoader<Gpu, Tile, From>,
                                    RegisterLoader<Gpu, Op, Tile, Input, From>>;
  template <bool IsWeight>
  using Matrix = MatrixSource<Tile, Input, kChunkBytes * size_of(Input) / size_of(Op::kOperand), IsWeight>;

  using ALoader =
      Loader<std::conditional_t<Source == GemmSource::aligned_conv, Im2colSource<Tile, Input>, Matrix<false>>>;
  using Packed = std::conditional_t<Layout == WeightLayout::fragments, FragmentsLoader<Gpu, Op, Tile>,
                                    PackedLoader<Gpu, Op, Tile>>;
  using WLoader = std::conditional_t<kHasBlockScales, Packed, Loader<Matrix<true>>>;
};

template <class Parts>
class Pipeline {
  using Gpu = typename Parts::Gpu;
  using Op = typename Parts::Op;
  using Tile = typename Parts::Tile;

 public:
  using Registers = Quadrants<Gpu, Op, Tile, Parts::kHasBlockScales || Op::kShortAccumulator>;

  TW_DEVICE Pipeline(const GemmParams& params, const Block& block, int thread)
      : params_(params),
        block_(block),
        registers_(thread),
        a_(params, block, Tile::copied_by(thread)),
        w_(params, block, {Registers::column_of(Tile::copied_by(thread).row), Tile::copied_by(thread).chunk}),
        own_chunk_(thread * kChunkBytes),
        group_(Gpu::uniform(thread / (kWavesPerGroup * Gpu::kLanes))) {}

  TW_DEVICE Registers& run() {
    TW_UNROLL
    for (int item = 0; item < kRingHalves - 1 - kLag; ++item)
      copy<true>(item, item / kHalvesPerStage * Tile::kStageBytes);
    await<0>();
    Gpu::meet();
    Gpu::await_turn(group_, group_ == 1);
    phase<3, /*Bounded=*/true, /*Multiplies=*/false>(Tile::kStageBytes, 0);

    int stage = 0;
    int k = 0;
    const auto depth = static_cast<int>(block_.k_end - block_.k_begin);
    if constexpr (Parts::kHasUnboundedPath) {
      const bool inside = block_.rows == 2 * Tile::kHalfRows &&
                          block_.col + ((params_.gated ? 1 : 2) * Tile::kHalfCols) <= params_.cols;
      multiply_until</*Bounded=*/false>(inside ? ((depth / kDepth) - kLead) * kDepth : 0, stage, k);
    }
    multiply_until</*Bounded=*/true>(depth, stage, k);
    Gpu::pass_turn(group_, group_ == 0);
    Gpu::template wait_for_copies<0, 0>();
    return registers_;
  }

 private:
  static constexpr int kDepth = Tile::kRowBytes / size_of(Op::kOperand);
  static constexpr int kLead = Parts::kCopiesAsynchronously ? 2 : 3;  ///< Loads run this many stages ahead.

  /// Where a wave passes its turn before it reads, the slot that it reads is left for one more phase.
  static constexpr int kLag = Gpu::kPassesWithoutWaiting ? 1 : 0;

  /// The halves that are on their way behind the one that a phase waits for.
  static constexpr int kInFlight = kRingHalves - 2 - (2 * kLag);

  static TW_FN constexpr int copies_behind(int item) {
    int copies = 0;
    for (int i = 1; i <= kInFlight; ++i)
      copies += is_weight(item + i) ? Parts::WLoader::kCopies : Parts::ALoader::kCopies;
    return copies;
  }

  template <int Item>
  static TW_DEVICE void await() {
    Gpu::template wait_for_copies<kInFlight, copies_behind(Item)>();
    Gpu::wait_for_shared_memory();
  }

  template <bool Bounded>
  TW_DEVICE void copy(int item, int stage) {
    const int address = stage + Tile::slot(item) + own_chunk_;
    if (is_weight(item)) {
      w_.template start<Bounded>(params_, half_of(item), address);
    } else {
      a_.template start<Bounded>(params_, half_of(item), address);
    }
    Gpu::close_half();
  }

  TW_DEVICE void read(int item, int stage) {
    const int address = stage + Tile::slot(item);
    is_weight(item) ? registers_.load_w(half_of(item), address) : registers_.load_a(address);
  }

  [[nodiscard]] TW_DEVICE typename Registers::Factors factors(int half, int k) const {
    typename Registers::Factors factors;
    TW_UNROLL
    for (int c = 0; c < Tile::kVec; ++c) factors[c] = 1.0F;
    if (Parts::kHasBlockScales && params_.packed.block_scales != nullptr) {
      TW_UNROLL
      for (int c = 0; c < Tile::kVec; ++c) {
        const int64_t row = weight_row(params_, block_.col, Tile::kHalfCols, half, registers_.first_column() + c);
        factors[c] = block_scale_at(expert_of(params_.packed, block_.batch), row, block_.k_begin + k);
      }
    }
    return factors;
  }

  /// The groups take turns to move data. Where passing the turn need not wait, a group does so before it moves any, so
  /// that the compiler may spread its reads among its MMAs.
  template <int Phase, bool Bounded, bool Multiplies = true>
  TW_DEVICE void phase(int stage, int k) {
    if constexpr (Gpu::kPassesWithoutWaiting) {
      await<Phase + 2>();
      Gpu::pass_turn(group_, true);
    }
    read(Phase + 1, Phase + 1 == kHalvesPerStage ? Tile::kStageBytes - stage : stage);
    copy<Bounded>((Phase + kHalvesPerStage - kLag) % kHalvesPerStage, Phase < kLag ? Tile::kStageBytes - stage : stage);
    typename Registers::Factors scales{};
    if constexpr (Multiplies) scales = factors(Phase % 2, k);
    if constexpr (!Gpu::kPassesWithoutWaiting) {
      await<Phase + 2>();
      Gpu::pass_turn(group_, true);
    }
    if constexpr (Multiplies) {
      Gpu::template set_priority<1>();
      registers_.multiply(Phase / 2, Phase % 2, scales);
      Gpu::template set_priority<0>();
    }
    Gpu::await_turn(group_, true);
  }

  template <bool Bounded>
  TW_DEVICE void multiply_until(int end, int& stage, int& k) {
    TW_NO_UNROLL
    for (; k < end; k += kDepth) {
      phase<0, Bounded>(stage, k);
      phase<1, Bounded>(stage, k);
      phase<2, Bounded>(stage, k);
      phase<3, Bounded>(stage, k);
      stage = Tile::kStageBytes - stage;
    }
  }

  const GemmParams& params_;
  const Block& block_;
  Registers registers_;
  typename Parts::ALoader a_;
  typename Parts::WLoader w_;
  int own_chunk_, group_;
};

/// Whether the block's outputs are whole, aligned runs of 16-bit values that need only scales and a bias.
template <class Tile>
TW_DEVICE bool is_plain(const GemmParams& params, const Block& block) {
  const EpilogueParams& epilogue = params.epilogue;
  const MatrixRef& out = epilogue.out;
  const uint64_t offsets = address_of(out.data) | static_cast<uint64_t>(2 * (out.row_stride | out.batch_stride));
  return !params.raw && epilogue.activation == Activation::none && epilogue.residual.data == nullptr &&
         out.dtype != DType::f32 && out.col_stride == 1 && offsets % kChunkBytes == 0 &&
         block.col + (2 * Tile::kHalfCols) <= params.cols;
}

/// The stock epilogue without its branches, which nothing hides where a processor holds one block.
template <class Tile, class Registers>
TW_DEVICE void finish_plainly(const EpilogueParams& params, const Block& block, Registers& registers) {
  constexpr int kVec = Tile::kVec;
  TW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int64_t col = block.col + (half * Tile::kHalfCols) + registers.first_column();
    const Array<float, kVec> scale = load_vec_or<kVec>(params.col_scale, block.batch, col, kVec, 1.0F);
    const Array<float, kVec> bias = load_vec_or<kVec>(params.bias, block.batch, col, kVec, 0.0F);
    const typename Registers::Vecs vecs = registers.vecs(half);
    TW_UNROLL
    for (int i = 0; i < Registers::kRows; ++i) {
      const int64_t row = block.row + registers.row(i);
      if (registers.row(i) >= block.rows) continue;
      const float row_scale = element_or(params.row_scale, block.batch, row, 1.0F);
      Array<float, kVec> values;
      TW_UNROLL
      for (int c = 0; c < kVec; ++c)
        values[c] = scale_and_bias(static_cast<float>(vecs[i][c]), row_scale, scale[c], bias[c]);
      store_words(static_cast<uint16_t*>(params.out.data) + offset_of(params.out, block.batch, row, 0) + col,
                  params.out.dtype == DType::bf16 ? encode<DType::bf16>(values) : encode<DType::f16>(values));
    }
  }
}

/// The accumulators rotate through the first vector's registers, so that the epilogue is compiled once. With two nested
/// loops, compilers hoist each column's bounds test out of the inner one and run out of scalar registers.
template <class Parts, class Registers>
TW_DEVICE void finish(const GemmParams& params, const Assignment& work, const Block& block, Registers& registers) {
  using Tile = typename Parts::Tile;
  using Epilogue = typename Parts::Epilogue;
  constexpr int kRows = Registers::kRows;
  if constexpr (std::is_same_v<Epilogue, StockEpilogue>) {
    if (is_plain<Tile>(params, block)) return finish_plainly<Tile>(params.epilogue, block, registers);
  }
  typename Registers::Vecs vecs = registers.vecs(0);
  typename Registers::Vecs second = registers.vecs(1);
  typename Epilogue::template Columns<Tile::kVec> columns{};
  TW_NO_UNROLL
  for (int step = 0; step < (params.gated ? 1 : 2) * kRows; ++step) {
    const int64_t row = block.row + registers.row(step % kRows);
    const int64_t col = block.col + (step / kRows * Tile::kHalfCols) + registers.first_column();
    const int count = at_most(params.cols - col, Tile::kVec);
    if (step == kRows) vecs = second;
    if (step % kRows == 0) columns = Epilogue::template columns<Tile::kVec>(params.epilogue, work.batch, col, count);
    if (registers.row(step % kRows) < block.rows && count > 0)
      deliver<Epilogue>(params, work, columns, row, col, count, vecs[0], second[0]);
    TW_UNROLL
    for (int next = 1; next < kRows; ++next) vecs[next - 1] = vecs[next];
    if (!params.gated) continue;
    TW_UNROLL
    for (int next = 1; next < kRows; ++next) second[next - 1] = second[next];
  }
}

template <class Parts>
TW_DEVICE void body(const GemmParams& params, ThreadId id) {
  using Tile = typename Parts::Tile;
  const Assignment work = find_work(params, id.block);
  if (!work.exists) return;
  const Block block{work.batch,   work.first_row, int64_t{work.tile.col} * (params.gated ? 1 : 2) * Tile::kHalfCols,
                    work.k_begin, work.k_end,     at_most(work.end_row - work.first_row, 2 * Tile::kHalfRows)};
  Pipeline<Parts> pipeline(params, block, static_cast<int>(id.local % Tile::kThreads));
  finish<Parts>(params, work, block, pipeline.run());
}

}  // namespace tilewright::pingpong
