#include "cuda/gemm/indexed/host/config.hpp"

#include "core/alignment.hpp"
#include "core/views.hpp"
#include "cuda/conv2d/few_channels.hpp"
#include "cuda/gemm/indexed/host/describe.hpp"
#include "cuda/gemm/indexed/tile.hpp"

namespace tilewright::cuda::indexed {

namespace {

/// TMA takes either axis as the dense one.
bool has_aligned_axis(const MatrixRef& matrix, int64_t batch, int64_t rows, int64_t k) {
  return has_vector_rows(matrix, batch, rows) || has_vector_rows(transposed(matrix), batch, k);
}

/// How many different matrices an operand has.
int64_t matrices_of(const GemmProblem& problem, const MatrixRef& matrix, int64_t outer_stride) {
  return (outer_stride == 0 ? 1 : problem.outer.count) * (matrix.batch_stride == 0 ? 1 : problem.batch);
}

/// The copy pads its rows to whole chunks.
void add_copy(OtherRoutes& others, int64_t rows, int64_t cols, DType dtype, int64_t launches) {
  others.copies += launches;
  others.copied_bytes += static_cast<double>(rows) * static_cast<double>(round_up(cols * size_of(dtype), kChunkBytes));
}

bool is_full_f32(DType dtype, const GemmProblem& problem) {
  return dtype == DType::f32 && problem.precision == Precision::full;
}

OtherRoutes others_for(const GemmProblem& problem) {
  const MatrixRef &x = problem.a, &w = problem.w, &out = problem.epilogue.out;
  OtherRoutes others{.launches = problem.outer.count,
                     .has_aligned_output = has_vector_rows(out, problem.batch, problem.m),
                     .splits_f32 = is_full_f32(x.dtype, problem)};
  if (!has_aligned_axis(x, problem.batch, problem.m, problem.k))
    add_copy(others, matrices_of(problem, x, problem.outer.a_stride) * problem.m, problem.k, x.dtype, others.launches);
  if (!has_aligned_axis(w, problem.batch, problem.n, problem.k))
    add_copy(others, matrices_of(problem, w, problem.outer.w_stride) * problem.n, problem.k, w.dtype, others.launches);
  if (out.col_stride != 1)
    add_copy(others, problem.outer.count * problem.batch * problem.m, problem.n, out.dtype, others.launches);
  if (x.dtype == DType::f32 && problem.m <= (w.col_stride == 1 ? 8 : 4) && others.copies == 0) {
    others.kernel = OtherRoutes::Kernel::gemv;
    others.splits_f32 = false;
  }
  return others;
}

OtherRoutes others_for(const Convolution& conv) {
  constexpr int kWidth = Convolution::kWidth;
  const TensorView &image = conv.image, &weight = conv.weight;
  const DType dtype = image.dtype;
  const int64_t channels = weight.shape[1], taps = extent_of(weight, Convolution::kDepth, weight.rank);
  OtherRoutes others{.launches = conv.upsamples ? 4 : 1, .splits_f32 = is_full_f32(dtype, conv.problem)};
  const bool is_thin = !others.splits_f32 && taps > 1 && weight.shape[Convolution::kDepth] == 1;
  const bool is_narrow =
      channels == 1 || (channels == 4 && conv.problem.n == 4 && (image.strides[1] == 1 || taps == 1));
  if (conv.problem.batch > 1 && is_narrow && weight.shape[Convolution::kDepth] == 1) {
    others.kernel = OtherRoutes::Kernel::depthwise;
  } else if (is_thin && conv2d_thin::suits_few_channels(conv.problem.batch, channels * size_of(dtype) / 2,
                                                        conv.problem.n, taps, /*has_hopper=*/true)) {
    others.kernel = OtherRoutes::Kernel::few_channels;
  } else if (conv.problem.batch > 1 && taps > 1 && channels * size_of(dtype) % 128 != 0) {
    others.kernel = OtherRoutes::Kernel::untuned;
  }
  const bool needs_padding = others.kernel == OtherRoutes::Kernel::tuned && !keeps_alignment(channels, 2, dtype);
  const auto has_dense_channels = [](const TensorView& view) { return view.strides[1] == 1 || view.shape[1] == 1; };
  const auto copy = [&](const TensorView& view, int64_t times) {
    add_copy(others, times * view.elements() / view.shape[1], view.shape[1], view.dtype, times);
  };
  const bool is_transposed = taps == 1 && image.strides[kWidth] == 1 && conv.along(kWidth).stride == 1 &&
                             keeps_alignment(image.strides[1], 2, dtype) && (size_of(dtype) == 2 || others.splits_f32);
  if ((!has_dense_channels(image) || needs_padding) && !is_transposed)
    copy(image, needs_padding && conv.folded_channels() == channels ? others.launches : 1);
  if (!has_dense_channels(weight) || needs_padding || conv.upsamples) copy(weight, 1);
  const bool copies_output = !has_dense_channels(conv.out);
  if (copies_output) copy(conv.out, 1);
  others.has_aligned_output = (copies_output && !conv.upsamples) || keeps_alignment(conv.problem.n, 2, conv.out.dtype);
  return others;
}

}  // namespace

Key::Key(const GemmProblem& problem, const DeviceFacts& device)
    : params(describe(problem)),
      batches(problem.outer.count * problem.batch),
      channels(problem.k),
      input_elements(problem.k * ((matrices_of(problem, problem.a, problem.outer.a_stride) * problem.m) +
                                  (matrices_of(problem, problem.w, problem.outer.w_stride) * problem.n))),
      can_split(problem.outer.count == 1),
      batch_invariant(problem.batch_invariant),
      others(others_for(problem)),
      processors(device.processors),
      memory_bandwidth(device.memory_bandwidth) {}

Key::Key(const Convolution& conv, const DeviceFacts& device)
    : params(describe(conv)),
      batches(conv.problem.batch << params.phase_bits),
      channels(conv.weight.shape[1]),
      input_elements(conv.image.elements() + conv.weight.elements()),
      batch_invariant(conv.problem.batch_invariant),
      others(others_for(conv)),
      processors(device.processors),
      memory_bandwidth(device.memory_bandwidth) {}

int64_t count_blocks(const Config& config, const Key& key) {
  const Tile& tile = kTiles[config.tile];
  return key.batches * ceil_div(key.params.m, tile.m) * ceil_div(key.params.n, tile.n) * config.splits;
}

/// Tiles in which one warp has all of k give the same bits. Splitting k is of use only while it fills multiprocessors.
std::vector<Config> candidates(const Key& key) {
  constexpr int kLeastSplitK = 512;
  std::vector<Config> configs;
  configs.reserve(2 * kTiles.size());
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    const Tile& tile = kTiles[index];
    if (key.batch_invariant && tile.warps_k > 1) continue;
    configs.push_back({index});
    if (!key.can_split || key.batch_invariant || key.params.k < kLeastSplitK) continue;
    const int64_t k_tiles = ceil_div(key.params.k, tile.k);
    const int64_t most = lesser(int64_t{4} * key.processors / count_blocks({index}, key), k_tiles / 2);
    if (most > 1) configs.push_back({index, static_cast<int>(ceil_div(k_tiles, ceil_div(k_tiles, most)))});
  }
  return configs;
}

std::string name_of(const Config& config) {
  const Tile& tile = kTiles[config.tile];
  return std::to_string(tile.m) + "x" + std::to_string(tile.n) + "x" + std::to_string(tile.k) +
         (config.splits > 1 ? ",splits=" + std::to_string(config.splits) : "");
}

Config find_config(std::string_view name, const Key& key) {
  for (const Config& config : candidates(key)) {
    if (name_of(config) == name) return config;
  }
  throw std::invalid_argument("it has no such variant for this problem");
}

}  // namespace tilewright::cuda::indexed
