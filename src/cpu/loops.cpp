// The matrix product for processors with none of the SIMD targets: tiles of plain loops. It takes every problem.
#include <type_traits>

#include "cpu/groups.hpp"
#include "cpu/routes.hpp"
#include "cpu/tasks.hpp"
#include "kernels/conv/im2col.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::cpu {
namespace {

constexpr int kRows = 64;
constexpr int kCols = 32;
constexpr int kDepth = 128;

template <class Acc>
Acc load(const MatrixRef& matrix, int64_t offset) {
  if constexpr (std::is_integral_v<Acc>) {
    return static_cast<const int8_t*>(matrix.data)[offset];
  } else {
    if (matrix.dtype == DType::e4m3) return from_e4m3(static_cast<const uint8_t*>(matrix.data)[offset]);
    return load_float(matrix.data, matrix.dtype, offset);
  }
}

/// `depth` elements of one row of the im2col matrix.
template <class Acc>
void gather_patch(const GemmProblem& problem, int64_t group, int64_t row, int64_t k0, int depth, Acc* values) {
  const ConvGeometry& conv = problem.conv;
  const im2col::Anchor anchor = im2col::anchor_of(conv, row);
  const int64_t base = (group * problem.a.batch_stride) + anchor.offset;
  im2col::Tap tap = im2col::tap_of(conv, k0);
  for (int l = 0; l < depth; ++l, tap = im2col::advance(conv, tap, 1)) {
    values[l] = im2col::in_image(conv, anchor, tap) ? load<Acc>(problem.a, base + im2col::offset_of(conv, tap)) : Acc{};
  }
}

/// Applies the scale in row `row` of an operand's block scales, if it has them.
template <class Acc>
Acc scaled(Acc value, const MatrixRef& scales, int64_t row, int64_t k) {
  return scales.data == nullptr ? value : value * load<Acc>(scales, offset_of(scales, 0, row, k / kScaleBlock));
}

template <class Acc>
Acc weight_at(const GemmProblem& problem, int64_t batch, int64_t row, int64_t k) {
  if (!problem.is_packed) {
    return scaled(load<Acc>(problem.w, offset_of(problem.w, batch, row, k)), problem.w_block_scales, row / kScaleBlock,
                  k);
  }
  return static_cast<Acc>(value_at(problem.packed, row, k));
}

struct Tile {
  int64_t batch, row, col;
  int rows, cols;
};

template <class Acc>
using Line = std::array<Acc, kCols>;

template <class Acc>
std::array<Line<Acc>, kRows> multiply(const GemmProblem& problem, const Tile& tile, int64_t first_weight_row) {
  std::array<Line<Acc>, kRows> acc{};
  std::array<Line<Acc>, kDepth> weights{};
  std::array<Acc, kDepth> values{};
  for (int64_t k0 = 0; k0 < problem.k; k0 += kDepth) {
    const auto depth = static_cast<int>(lesser<int64_t>(kDepth, problem.k - k0));
    for (int j = 0; j < tile.cols; ++j) {
      for (int l = 0; l < depth; ++l) weights[l][j] = weight_at<Acc>(problem, tile.batch, first_weight_row + j, k0 + l);
    }
    for (int i = 0; i < tile.rows; ++i) {
      if (problem.is_conv) {
        gather_patch(problem, tile.batch, tile.row + i, k0, depth, values.data());
      } else {
        for (int l = 0; l < depth; ++l) {
          values[l] = scaled(load<Acc>(problem.a, offset_of(problem.a, tile.batch, tile.row + i, k0 + l)),
                             problem.a_block_scales, tile.row + i, k0);
        }
      }
      Line<Acc> partial{};
      for (int l = 0; l < depth; ++l) {
#pragma omp simd
        for (int j = 0; j < kCols; ++j) partial[j] += values[l] * weights[l][j];
      }
      for (int j = 0; j < kCols; ++j) acc[i][j] += partial[j];
    }
  }
  return acc;
}

template <class Acc>
void compute(const GemmProblem& problem, const Tile& tile) {
  const auto acc = multiply<Acc>(problem, tile, tile.col);
  const auto up = problem.gated() ? multiply<Acc>(problem, tile, tile.col + problem.epilogue.up_offset) : acc;
  for (int i = 0; i < tile.rows; ++i) {
    for (int j = 0; j < tile.cols; ++j) {
      finish_element(problem.epilogue, tile.batch, tile.row + i, tile.col + j, static_cast<float>(acc[i][j]),
                     static_cast<float>(up[i][j]));
    }
  }
}

class LoopsRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "loops"; }
  [[nodiscard]] Features features() const override {
    return kEveryInputType | kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue |
           Features{Feature::weight_beyond_f16, Feature::zero_points, Feature::input_block_scales,
                    Feature::grouped_rows, Feature::convolution_3d};
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& /*context*/) const override {
    if (!problem.is_grouped()) return run(problem);
    for (int expert = 0; expert < problem.groups.count; ++expert) {
      if (const GemmProblem group = problem_of_group(problem, expert); group.m > 0) run(group);
    }
  }

 private:
  static void run(const GemmProblem& problem) {
    const int64_t down = ceil_div(problem.m, kRows);
    const int64_t across = ceil_div(problem.out_cols(), kCols);
    run_tasks(problem.batch * down * across, thread_limit(), [&](int64_t index) {
      const int64_t row = index / across % down * kRows;
      const int64_t col = index % across * kCols;
      const Tile tile{.batch = index / across / down,
                      .row = row,
                      .col = col,
                      .rows = static_cast<int>(lesser<int64_t>(kRows, problem.m - row)),
                      .cols = static_cast<int>(lesser<int64_t>(kCols, problem.out_cols() - col))};
      problem.a.dtype == DType::i8 ? compute<int32_t>(problem, tile) : compute<float>(problem, tile);
    });
  }
};

}  // namespace

const GemmRoute& loops_route() {
  static const LoopsRoute route;
  return route;
}

}  // namespace tilewright::cpu
