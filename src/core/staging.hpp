// Turning tensors into the matrices of a GemmProblem, through scratch copies where their strides will not do.
#pragma once

#include <string_view>
#include <vector>

#include "core/views.hpp"

namespace tilewright {

/// A tensor whose axes are grouped: [0, first_row) are the batch, [first_row, first_col) the rows, and the rest
/// columns, which only a filter spreads over several axes. A convolution's image is (B, D, H, W, C) instead.
struct Operand {
  TensorView view;
  int first_row = 0;
  int first_col = 0;
};

enum Role : unsigned char { kA, kWeight, kOut, kResidual, kRowScale, kBlockScales, kRoles };

inline constexpr std::array<std::string_view, kRoles> kRoleNames = {"input",    "weight",  "out",
                                                                    "residual", "a_scale", "a_scale"};

/// A validated product. The problem lacks its operands' pointers and strides.
struct GemmCall {
  GemmProblem problem;
  std::array<std::optional<Operand>, kRoles> operands;
  const int32_t* column_order =
      nullptr;  ///< If present, A is always staged, and its copy's column j is column_order[j].
};

/// Which operands are replaced by dense copies whose rows are padded to a multiple of 16 bytes.
struct Staging {
  unsigned roles = 0;            ///< This has a bit for each Role.
  bool widens_channels = false;  ///< The zeros that pad an image's pixels count as channels, in the filter too.
  bool gathers_rows = false;   ///< A's copy has the rows of a grouped product in their order, so it needs no `sources`.
  bool batches_lines = false;  ///< A convolution's output needs no copy, because each of its lines is a matrix.

  [[nodiscard]] bool has(int role) const { return ((roles >> role) & 1U) != 0; }
};

/// Where the copies lie in the workspace.
struct Scratch {
  std::array<TensorView, kRoles> views;
  size_t bytes = 0;
};

/// The columns of a matrix's copy, with their padding.
int64_t padded_columns(int64_t cols, DType dtype);

Scratch lay_out_scratch(const GemmCall& call, Staging staging, std::byte* workspace);

/// The problem that a route sees. With no workspace, copies get addresses that are fit only for planning.
GemmProblem lower(const GemmCall& call, Staging staging, std::byte* workspace = nullptr);

/// Every staging worth offering to routes, the cheapest first. Operands that are aligned rows are in none.
std::vector<Staging> useful_stagings(const GemmCall& call);

}  // namespace tilewright
