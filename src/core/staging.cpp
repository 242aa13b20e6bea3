#include "core/staging.hpp"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include <tilewright/call.hpp>

#include "core/alignment.hpp"

namespace tilewright {
namespace {

/// Long rows are padded to whole cache lines and shorter ones to sectors, because TMA is much slower on rows that
/// straddle them.
constexpr int kLineBytes = 128;
constexpr int kLongRowBytes = 512;

constexpr int kChannelAxis = 4;

int64_t vector_elements(DType dtype) { return kChunkBytes / size_of(dtype); }

bool is_scale(int role) { return role == kRowScale || role == kBlockScales; }
bool is_image(const GemmProblem& problem, int role) { return problem.is_conv && role == kA; }
bool is_filter(const GemmProblem& problem, int role) { return problem.is_conv && role == kWeight; }

/// Empty if a group of axes has no single stride. Strides that are never stepped over are made aligned ones.
std::optional<MatrixRef> as_matrix(const TensorView& view, const Operand& axes) {
  const int64_t unit = vector_elements(view.dtype);
  if (view.elements() == 0) return MatrixRef{.row_stride = unit, .col_stride = 1, .dtype = view.dtype};
  const auto batch = collapse(view, 0, axes.first_row);
  const auto row = collapse(view, axes.first_row, axes.first_col);
  const auto col = collapse(view, axes.first_col, view.rank);
  if (!batch || !row || !col) return std::nullopt;
  const int64_t cols = extent_of(view, axes.first_col, view.rank);
  MatrixRef matrix{.data = view.data,
                   .batch_stride = *batch,
                   .row_stride = *row,
                   .col_stride = cols == 1 ? 1 : *col,
                   .dtype = view.dtype};
  if (extent_of(view, axes.first_row, axes.first_col) == 1) {
    matrix.row_stride = round_up(cols * std::max<int64_t>(std::abs(matrix.col_stride), 1), unit);
  }
  return matrix;
}

/// Gives each axis of extent 1 the stride that it would have in a dense image.
TensorView tidy_image(TensorView image) {
  if (image.shape[kChannelAxis] == 1) image.strides[kChannelAxis] = 1;
  for (int axis = kChannelAxis - 1; axis >= 0; --axis) {
    if (image.shape[axis] == 1) image.strides[axis] = image.shape[axis + 1] * image.strides[axis + 1];
  }
  return image;
}

void bind_image(GemmProblem& problem, const TensorView& view) {
  const TensorView image = tidy_image(view);
  problem.a = {
      .data = image.data, .batch_stride = problem.conv_groups() > 1 ? problem.conv.channels : 0, .dtype = image.dtype};
  problem.conv.image_stride = image.strides[0];
  problem.conv.frame_stride = image.strides[1];
  problem.conv.row_stride = image.strides[2];
  problem.conv.pixel_stride = image.strides[3];
}

enum class Fit : unsigned char { aligned_rows, strided, unreadable };

Fit fit_of(const GemmCall& call, int role, const Operand& operand) {
  if (role == kA && call.column_order != nullptr) return Fit::unreadable;
  if (is_image(call.problem, role)) {
    const TensorView image = tidy_image(operand.view);
    if (image.strides[kChannelAxis] != 1) return Fit::unreadable;
    GemmProblem problem = call.problem;
    bind_image(problem, image);
    const bool ascending =
        *std::min_element(image.strides.begin(), image.strides.begin() + kChannelAxis) >= image.shape[kChannelAxis];
    return ascending && has_aligned_pixels(problem) ? Fit::aligned_rows : Fit::strided;
  }
  const auto matrix = as_matrix(operand.view, operand);
  if (!matrix || (is_filter(call.problem, role) && matrix->col_stride != 1)) return Fit::unreadable;
  if (is_scale(role) || operand.view.elements() == 0) return Fit::aligned_rows;
  const bool ascending =
      matrix->row_stride >= extent_of(operand.view, operand.first_col, operand.view.rank) && matrix->batch_stride >= 0;
  return ascending && has_vector_rows(*matrix, role == kWeight ? call.problem.weight_batch() : call.problem.batch,
                                      extent_of(operand.view, operand.first_row, operand.first_col))
             ? Fit::aligned_rows
             : Fit::strided;
}

void bind_matrix(GemmProblem& problem, int role, const MatrixRef& matrix) {
  switch (role) {
    case kA: problem.a = matrix; break;
    case kWeight: problem.w = matrix; break;
    case kOut: problem.epilogue.out = matrix; break;
    case kResidual: problem.epilogue.residual = matrix; break;
    case kBlockScales: problem.a_block_scales = matrix; break;
    default: problem.epilogue.row_scale = {.data = matrix.data, .stride = problem.m > 1 ? matrix.row_stride : 0};
  }
}

void bind(GemmProblem& problem, int role, const TensorView& view, const Operand& axes) {
  if (is_image(problem, role)) {
    bind_image(problem, view);
  } else if (const auto matrix = as_matrix(view, axes)) {
    bind_matrix(problem, role, *matrix);
  }
}

/// The same convolution of one group, with a batch entry for each line of its output.
GemmCall with_batched_lines(GemmCall call) {
  GemmProblem& problem = call.problem;
  problem.batches_lines = true;
  problem.batch = problem.m / problem.conv.out_width;
  problem.m = problem.conv.out_width;
  for (const int role : {kOut, kResidual}) {
    if (auto& operand = call.operands[role]) operand->first_row = operand->first_col - 1;
  }
  return call;
}

bool has_aligned_lines(const GemmCall& call) {
  if (!call.problem.is_conv || call.problem.batch > 1) return false;
  const GemmCall lines = with_batched_lines(call);
  return std::ranges::all_of(std::array{kOut, kResidual}, [&](int role) {
    const auto& operand = lines.operands[role];
    return !operand || fit_of(lines, role, *operand) == Fit::aligned_rows;
  });
}

}  // namespace

int64_t padded_columns(int64_t cols, DType dtype) {
  const int bytes = size_of(dtype);
  if (cols * bytes >= kLongRowBytes) return round_up(cols, kLineBytes / bytes);
  return round_up(cols, (cols * bytes > kSectorBytes ? kSectorBytes : kChunkBytes) / bytes);
}

Scratch lay_out_scratch(const GemmCall& call, Staging staging, std::byte* workspace) {
  Scratch scratch;
  const uintptr_t base = workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace) : kWorkspaceAlignment;
  for (int role = 0; role < kRoles; ++role) {
    const auto& operand = call.operands[role];
    if (!operand || !staging.has(role)) continue;
    TensorView padded = operand->view;
    if (role == kA && staging.gathers_rows) padded.shape[0] = call.problem.m;
    // Padding a depthwise output's single column would multiply its size, so its groups lie side by side.
    const bool depthwise =
        (role == kOut || role == kResidual) && call.problem.is_conv && call.problem.n == 1 && call.problem.batch > 1;
    if (!is_scale(role) && !depthwise && (!is_filter(call.problem, role) || staging.widens_channels)) {
      int64_t& cols = padded.shape[padded.rank - 1];
      cols = is_filter(call.problem, role) ? round_up(cols, vector_elements(padded.dtype))
                                           : padded_columns(cols, padded.dtype);
    }
    // A matrix that the whole batch shares is copied once.
    const bool shared = !is_image(call.problem, role) && collapse(padded, 0, operand->first_row) == 0;
    if (shared) std::fill_n(padded.shape.begin(), operand->first_row, 1);
    TensorView& view = scratch.views[role];
    view = dense_like(padded, padded.dtype);
    if (depthwise) {
      for (int axis = 1; axis + 1 < view.rank; ++axis) view.strides[axis] *= view.shape[0];
      view.strides[0] = 1;
    }
    if (role == kResidual && staging.has(kOut) && view.dtype == scratch.views[kOut].dtype &&
        same_shape(view, scratch.views[kOut])) {
      view.data = scratch.views[kOut].data;  // Routes allow a residual that is the output itself.
      continue;
    }
    view.data = reinterpret_cast<void*>(base + scratch.bytes);  // NOLINT(performance-no-int-to-ptr)
    scratch.bytes += round_up(static_cast<size_t>(view.elements()) * size_of(view.dtype), kWorkspaceAlignment);
  }
  return scratch;
}

GemmProblem lower(const GemmCall& call, Staging staging, std::byte* workspace) {
  if (std::exchange(staging.batches_lines, false)) return lower(with_batched_lines(call), staging, workspace);
  GemmProblem problem = call.problem;
  if (staging.roles == 0) {
    for (int role = 0; role < kRoles; ++role) {
      if (const auto& operand = call.operands[role]) bind(problem, role, operand->view, *operand);
    }
    return problem;
  }
  const Scratch scratch = lay_out_scratch(call, staging, workspace);
  // The size depends on m, so it must not sway the choice of a batch-invariant route.
  problem.staged_bytes = problem.batch_invariant ? 0 : static_cast<int64_t>(scratch.bytes);
  if (call.column_order != nullptr && !problem.batch_invariant) {
    // Every route pays for the gather, so it is no reason to prefer one.
    const Staging gather{.roles = 1U << kA, .gathers_rows = staging.gathers_rows};
    problem.staged_bytes -= static_cast<int64_t>(lay_out_scratch(call, gather, nullptr).bytes);
  }
  if (staging.gathers_rows) problem.groups = {.offsets = problem.groups.offsets, .count = problem.groups.count};
  if (staging.widens_channels) {
    const int64_t taps = problem.k / problem.conv.channels;
    problem.conv.channels = static_cast<int32_t>(round_up(problem.conv.channels, vector_elements(problem.a.dtype)));
    problem.k = taps * problem.conv.channels;
  }
  for (int role = 0; role < kRoles; ++role) {
    const auto& operand = call.operands[role];
    if (operand) bind(problem, role, staging.has(role) ? scratch.views[role] : operand->view, *operand);
  }
  return problem;
}

std::vector<Staging> useful_stagings(const GemmCall& call) {
  unsigned needed = 0;
  unsigned optional = 0;
  for (int role = 0; role < kRoles; ++role) {
    const auto& operand = call.operands[role];
    const Fit fit = operand ? fit_of(call, role, *operand) : Fit::aligned_rows;
    if (fit != Fit::aligned_rows) (fit == Fit::unreadable ? needed : optional) |= 1U << role;
  }
  const GemmProblem& problem = call.problem;
  const bool can_widen =
      problem.is_conv && problem.batch == 1 && problem.conv.channels % vector_elements(problem.a.dtype) != 0;
  constexpr unsigned kInputs = (1U << kA) | (1U << kWeight);
  // Each expert has its own order of k, so only a copy of the rows themselves can follow it.
  const bool must_gather = problem.is_grouped() && call.column_order != nullptr;
  std::vector<Staging> stagings;
  for (unsigned subset = 0; subset <= optional; ++subset) {
    if ((subset & ~optional) != 0) continue;
    stagings.push_back({.roles = needed | subset, .gathers_rows = must_gather});
    if (problem.groups.sources != nullptr && !must_gather && !Staging{subset}.has(kA)) {
      stagings.push_back({.roles = needed | subset | (1U << kA), .gathers_rows = true});
    }
    if (can_widen && (subset & kInputs) == 0) {
      stagings.push_back({.roles = needed | subset | kInputs, .widens_channels = true});
    }
  }
  constexpr unsigned kOutputs = (1U << kOut) | (1U << kResidual);
  if ((needed & kOutputs) != 0 && has_aligned_lines(call)) {
    for (Staging staging : std::vector(stagings)) {
      staging.roles &= ~kOutputs;
      staging.batches_lines = true;
      stagings.push_back(staging);
    }
  }
  if (stagings.size() == 1) return stagings;
  std::vector<std::pair<size_t, Staging>> priced;
  priced.reserve(stagings.size());
  for (const Staging staging : stagings) priced.emplace_back(lay_out_scratch(call, staging, nullptr).bytes, staging);
  std::ranges::sort(priced, {}, [](const auto& entry) {
    return std::tuple(entry.second.widens_channels, entry.first, entry.second.roles, entry.second.gathers_rows);
  });
  std::ranges::transform(priced, stagings.begin(), [](const auto& entry) { return entry.second; });
  return stagings;
}

}  // namespace tilewright
