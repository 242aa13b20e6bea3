// A block of filters, packed once at their whole depth, times rows of floats that are read where they lie. Tables give
// the offset of each row and of each element in a row, so a strip costs nothing to set up and k is never padded.
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Element k of row i of a group is data[group * group_pitch + rows[i] + taps[k]].
struct IndirectRows {
  static constexpr int kMost = 24;  ///< Each panel takes this many rows in turn. It is a multiple of every strip.

  const float* data;
  int group_pitch;
  const int* rows;  ///< There are always `kMost`, and all can be read.
  const int* taps;
  int count;
};

class IndirectProduct {
 public:
  /// If `runs_along_k`, the taps must come in runs of `run` neighbouring floats.
  IndirectProduct(const GemmProblem& problem, const FilterBlock& block, int run, Scratch& scratch)
      : problem_(problem),
        block_(block),
        depth_(static_cast<int>(problem.k)),
        width_(round_up(block.filters, kLanes)),
        adds_rows_(adds_row_residuals(problem.epilogue) && problem.epilogue.out.dtype == DType::f32 &&
                   block.groups == 1),
        is_direct_((stores_plain_floats(problem.epilogue) || adds_rows_) && block.filters >= kLanes),
        last_vector_((is_direct_ ? block.filters : width_) - kLanes),
        along_k_(runs_along_k(problem, run)),
        scratch_(scratch) {
    for (int group = 0; group < block.groups; ++group) pack(group);
  }

  static bool runs_along_k(const GemmProblem& problem, int run) {
    return problem.n <= lesser(kFewFilters, kLanes - 1) && run % kLanes == 0;
  }

  /// The rows are those of the output from `first` on.
  void run(const IndirectRows& rows, int64_t first) const {
    const EpilogueParams& params = problem_.epilogue;
    const int64_t pitch = is_direct_ ? params.out.row_stride : block_.groups * width_;
    float* const sums =
        is_direct_ ? static_cast<float*>(params.out.data) + offset_of(params.out, block_.group, first, block_.filter)
                   : scratch_.turned;
    for (int group = 0; group < block_.groups; ++group) {
      for (int line = 0; line < width_; line += kPanel) {
        const int output = (group * width_) + line;
        const int width = lesser(kPanel, width_ - line);
        multiply_panel({.data = rows.data + (group * rows.group_pitch),
                        .rows = rows.rows,
                        .taps = rows.taps,
                        .panel = panel_at(group, line),
                        .biases = scratch_.biases + output,
                        .sums = sums + output,
                        .pitch = pitch,
                        .last_vector = lesser(width - kLanes, last_vector_ - line)},
                       rows.count, width);
      }
    }
    for (int i = 0; is_direct_ && adds_rows_ && i < rows.count; ++i)
      add_to_all(row_residual(params, block_.group, first + i), sums + (i * pitch), block_.filters);
    if (is_direct_) return;
    activate(params.activation, sums, rows.count * static_cast<int>(pitch));
    for (int i = 0; i < rows.count; ++i) {
      write_out(params, &MatrixRef::col_stride, block_.group, first + i, block_.filter, sums + (i * pitch),
                block_.groups * block_.filters, scratch_);
    }
  }

 private:
  static constexpr int kFewFilters = 4;
  static constexpr int kFilterPitch = kMaxIndirectDepth + kMaxLanes;  ///< The rows fall in different cache sets.
  static_assert((IndirectRows::kMost * kMaxPackedLines) + kSlack <= sizeof(Scratch::turned) / sizeof(float));

  struct PanelProduct {
    const float* data;
    const int *rows, *taps;
    const float *panel, *biases;
    float* sums;
    int64_t pitch;
    int last_vector;  ///< The panel's last vector starts at this column.

    template <int Rows>
    TW_SIMD_INLINE void locate(int first, const float* (&inputs)[Rows]) const {
      TW_UNROLL_ALL
      for (int i = 0; i < Rows; ++i) {
        inputs[i] = data + rows[lesser(first + i, IndirectRows::kMost - 1)];
        asm("" : "+r"(inputs[i]));  // Otherwise GCC adds the row to each tap anew.
      }
    }
  };

  static TW_SIMD_INLINE void add_to_all(float term, float* values, int count) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(load(values + i) + splat(term), values + i);
    for (; i < count; ++i) values[i] += term;
  }

  [[nodiscard]] float* panel_at(int group, int line) const {
    return scratch_.packed + (((group * width_) + line) * depth_);
  }

  void pack(int group) const {
    const Tile tile{.batch = block_.group + group, .col = block_.filter, .cols = block_.filters};
    load_terms(problem_.epilogue.bias, tile.batch, tile.col, tile.cols, 0.0F, scratch_.biases + (group * width_));
    const Lines filters(problem_, tile, true);
    if (along_k_) return filters.load(0, kFewFilters, 0, depth_, depth_, scratch_.packed, kFilterPitch);
    if (filters.side_by_side()) {
      for (int k = 0; k < depth_; ++k) {
        pack_word<kPanel>(filters.across(last_vector_ + kLanes, k, scratch_.strip), last_vector_, k, panel_at(group, 0),
                          depth_);
      }
      return;
    }
    for (int line = 0; line < width_; line += kLanes) {
      const int panel = line / kPanel * kPanel;
      const int width = lesser(kPanel, width_ - panel);
      const int first = lesser(line, last_vector_);
      for (int k = 0; k < depth_; k += kChunk) {
        pack_floats(filters, first, k, lesser(kChunk, depth_ - k), panel_at(group, panel) + (k * width) + line - panel,
                    width, scratch_);
      }
    }
  }

  template <int Vectors = kPanelVectors>
  TW_SIMD_INLINE void multiply_panel(const PanelProduct& product, int rows, int width) const {
    if constexpr (Vectors > 1) {
      if (width < Vectors * kLanes) return multiply_panel<Vectors - 1>(product, rows, width);
      // One or two strips of four rows come last if they waste less than a strip of six would.
      const int spare = rows % 6;
      const int in_sixes = spare == 0 || spare == 5 ? rows : greater(0, rows - spare - (spare <= 2 ? 6 : 0));
      if (in_sixes > 0) multiply<6, Vectors>(product, 0, in_sixes);
      if (in_sixes < rows) multiply<4, Vectors>(product, in_sixes, rows);
    } else if (!along_k_) {
      multiply<8, 1>(product, 0, rows);  // Fewer than eight sums would wait on their own results.
    } else if (block_.filters == 1) {
      multiply_along_k<8, 1>(product, rows);
    } else {
      multiply_along_k<3, kFewFilters>(product, rows);
    }
  }

  template <int Rows, int Vectors>
  TW_NOINLINE void multiply(const PanelProduct& product, int first, int end) const {
    const auto column_of = [&](int v) { return v + 1 < Vectors ? v * kLanes : product.last_vector; };
    for (; first < end; first += Rows) {
      const float* inputs[Rows];
      product.locate(first, inputs);
      const int64_t pitch = product.pitch;
      float* const sums = product.sums + (first * pitch);
      Floats acc[Rows][Vectors];
      TW_UNROLL_ALL
      for (int i = 0; i < Rows; ++i) {
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v) {
          acc[i][v] = load(product.biases + column_of(v));
          if (v * kLanes % 16 == 0)
            prefetch(reinterpret_cast<uintptr_t>(sums) + ((((IndirectRows::kMost + i) * pitch) + (v * kLanes)) * 4));
        }
      }
      const float* panel = product.panel;
      for (const int *tap = product.taps, *const last = tap + depth_; tap < last; ++tap, panel += Vectors * kLanes) {
        FloatOp::step(inputs, *tap, panel, acc);
      }
      store_rows(acc, end - first, sums, pitch, product.last_vector);
    }
  }

  /// A few filters would leave most lanes of a panel idle, so vectors run along k, and each output is a dot product.
  template <int Rows, int Filters>
  TW_NOINLINE void multiply_along_k(const PanelProduct& product, int rows) const {
    for (int first = 0; first < rows; first += Rows) {
      const float* inputs[Rows];
      product.locate(first, inputs);
      Floats acc[Rows][Filters];
      TW_UNROLL_ALL
      for (int i = 0; i < Rows * Filters; ++i) acc[i / Filters][i % Filters] = splat(0.0F);
      for (int64_t k = 0; k < depth_; k += kLanes) {
        Floats values[Rows];
        TW_UNROLL_ALL
        for (int i = 0; i < Rows; ++i) values[i] = load(inputs[i] + product.taps[k]);
        TW_UNROLL_ALL
        for (int j = 0; j < Filters; ++j) {
          const Floats weights = load(product.panel + (j * kFilterPitch) + k);
          TW_UNROLL_ALL
          for (int i = 0; i < Rows; ++i) accumulate(values[i], weights, acc[i][j]);
        }
      }
      TW_UNROLL_ALL
      for (int i = 0; i < Rows; ++i) {
        Floats sums = splat(0.0F);
        TW_UNROLL_ALL
        for (unsigned j = 0; j < Filters; ++j) sums = lane_numbers() == j ? sum_in_every_lane(acc[i][j]) : sums;
        store(sums + load(product.biases), product.sums + ((first + i) * product.pitch));
      }
    }
  }

  const GemmProblem& problem_;
  FilterBlock block_;
  int depth_;
  int width_;  ///< This counts a group's filters, rounded up to whole vectors.
  bool adds_rows_;
  bool is_direct_;   ///< The microkernel stores the results.
  int last_vector_;  ///< The last vector starts at this filter. If it is stored directly, it overlaps the one before.
  bool along_k_;
  Scratch& scratch_;
};

/// A matrix product of at most a chunk's depth.
inline void shallow(const GemmProblem& problem, const FilterBlock& block, int64_t first, int64_t last,
                    Scratch& scratch) {
  constexpr int kMost = IndirectRows::kMost;
  constexpr int64_t kLongestStride = INT32_MAX / (kMost + kChunk);
  const MatrixRef& a = problem.a;
  const auto depth = static_cast<int>(problem.k);
  const bool in_place = a.dtype == DType::f32 &&
                        greater(std::abs(a.row_stride), std::abs(a.col_stride)) <= kLongestStride &&
                        (a.col_stride == 1 || !IndirectProduct::runs_along_k(problem, depth));
  const auto row_stride = static_cast<int>(in_place ? a.row_stride : kChunk + kMaxLanes);
  const auto col_stride = static_cast<int>(in_place ? a.col_stride : 1);
  const IndirectProduct product(problem, block, depth, scratch);
  int taps[kChunk];
  for (int k = 0; k < depth; ++k) taps[k] = k * col_stride;
  int rows[kMost];
  for (int64_t row = first; row < last; row += kMost) {
    const auto count = static_cast<int>(lesser<int64_t>(kMost, last - row));
    if (row == first || count < kMost) {
      for (int i = 0; i < kMost; ++i) rows[i] = lesser(i, count - 1) * row_stride;
    }
    const float* data = scratch.acc;
    if (in_place) {
      data = static_cast<const float*>(a.data) + offset_of(a, block.group, row, 0);
    } else {
      Lines(problem, {.batch = block.group, .row = row, .rows = count}, false)
          .load(0, count, 0, depth, depth, scratch.acc, row_stride);
    }
    product.run({.data = data, .rows = rows, .taps = taps, .count = count}, row);
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
