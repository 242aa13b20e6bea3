// What each SIMD target offers. A kernel does one task on the calling thread.
#pragma once

#include "core/problem.hpp"
#include "cpu/planar.hpp"
#include "cpu/small_planes.hpp"
#include "kernels/group_norm/params.hpp"
#include "kernels/rows/params.hpp"

namespace tilewright::cpu {

/// A rectangle of one batch entry's output.
struct Tile {
  int64_t batch, row, col;
  int rows, cols;
};

/// Cache blocks, in 32-bit words. The blocked kernel packs one operand's lines across the lanes of vectors, and
/// broadcasts the other's. The packed block stays in L2, and a strip of broadcast lines in L1.
/// The chunks of k are the same in every tiling, so none changes a result's bits.
inline constexpr int kChunk = 256;
inline constexpr int kMaxPackedLines = 256;
/// Only AMX, whose processors have a large L2, packs more than half of this.
inline constexpr int kPackedWords = 2 * kMaxPackedLines * kChunk;
inline constexpr int kMaxLines = 2048;
inline constexpr int kAccumulatorWords = 288 * 1024;
inline constexpr int kMaxStripLines = 12;  ///< This is a multiple of every vector op's strip.
inline constexpr int kAmxSide = 16;        ///< A tile register has this many rows, of this many words.
inline constexpr int kMaxStreamRows = 12;

inline constexpr int kMaxLanes = 16;

/// Room after a buffer's last element, for four vectors of the widest target.
inline constexpr int kSlack = 4 * kMaxLanes;

/// A thread's working memory, the same for every problem.
struct alignas(64) Scratch {
  float packed[kPackedWords];
  float acc[kAccumulatorWords + (kMaxLanes * kMaxPackedLines)];  ///< Lines are transposed a vector's worth at a time.
  float strip[2 * kAmxSide * kChunk];
  float corrections[kMaxPackedLines];
  float col_scales[kMaxLines + kSlack];
  float biases[kMaxLines + kSlack];
  float residual[kMaxLines + kSlack];
  float turned[4 * (kMaxLines + kSlack)];
};

/// The calling thread's.
Scratch& scratch();

/// Tokens [first, last) of channels [channel, channel + channels), counted over all of a call's sequences.
struct Conv1dTile {
  int64_t first, last, channel;
  int channels;
  bool along_channels;  ///< If this is false, vectors hold tokens, and the tile must have them all.
};
inline constexpr int kMaxConv1dChannels = 4096;

inline constexpr int kMaxDepthwiseTaps = 128;
inline constexpr int kMaxDepthwiseFilters = 8;    ///< A group has at most this many.
inline constexpr int kDepthwiseOutputs = 128;     ///< A tile has at most this many output channels.
inline constexpr int kMaxDepthwiseOutputs = 256;  ///< One that reads its inputs in place may have this many.

inline constexpr int kMaxIndirectDepth = 2048;  ///< This bounds k times the groups of a block.

/// On AMX, a step of `patch` takes this many channels of one tap, and a filter has at most this many steps.
inline constexpr int kAmxChannels = 2 * kAmxSide;
inline constexpr int kMaxAmxPatchSteps = 256;

inline int64_t amx_patch_steps(const ConvGeometry& conv) {
  return int64_t{conv.filter_depth} * conv.filter_height * conv.filter_width * ceil_div(conv.channels, kAmxChannels);
}

/// The same filters of some groups of a convolution, or weight rows of one batch entry. If there are several groups,
/// the filters are all of them, and fill whole vectors.
struct FilterBlock {
  int64_t group, filter;
  int groups, filters;
};

/// Whether each group's outputs and residuals follow those of the one before, as if they were more of its columns.
inline bool groups_adjoin(const GemmProblem& problem) {
  const auto adjoin = [&](const MatrixRef& matrix) {
    return matrix.data == nullptr || matrix.batch_stride == problem.n * matrix.col_stride;
  };
  return adjoin(problem.epilogue.out) && adjoin(problem.epilogue.residual);
}

/// Whether neighbouring rows touch, as they do if the channels come first, so that vectors run across them.
inline bool normalizes_across_rows(const RmsNormProblem& problem) {
  return problem.x.col_stride != 1 && problem.x.strides[0] == 1 && problem.axes.extents[0] >= kMaxLanes / 2;
}

/// Some pixels of some groups of one image.
struct NormBlock {
  int64_t image, pixel, pixels, group, groups;
};

/// The distances of a group's elements from `origin`. In double, these lose nothing that matters.
struct GroupSums {
  double origin = 0, count = 0, sum = 0, squares = 0;

  /// Adds sums of distances from another origin.
  void add(const GroupSums& part) {
    if (count == 0) origin = part.origin;
    const double gap = part.origin - origin;
    count += part.count;
    sum += part.sum + (part.count * gap);
    squares += part.squares + (gap * ((2 * part.sum) + (part.count * gap)));
  }
};

/// A normalised element is (x - mean) * scale + offset. The offset makes up for the rounding of the mean.
struct GroupTerms {
  float mean, scale, offset;
};

/// The target's rows are the source's columns. Elements have 2 or 4 bytes, and each row spans at least a vector,
/// and each column 16 bytes.
struct Transposition {
  const std::byte* source;
  int64_t source_pitch;
  std::byte* target;
  int64_t target_pitch;
  int64_t rows, cols;
  int element_bytes;
};

/// What the cost models need to know of the blocked kernel's MMA op.
struct MmaFacts {
  int strip_lines = kMaxStripLines;  ///< A tile's broadcast lines are best a multiple of this.
  int per_word = 1;                  ///< It takes this many elements in the time of one float.
  double vectors_per_cycle = 2;      ///< It multiplies this many vectors of words by a word.
  bool is_amx = false;
};

struct Kernels {
  int lanes;          ///< A vector holds this many floats.
  int panel_vectors;  ///< The microkernel is this many vectors wide.
  void (*blocked)(const GemmProblem&, const Tile&, bool packs_weights, Scratch&);
  void (*stream)(const GemmProblem&, const Tile&, Scratch&);
  /// In these two, a tile's columns count the outputs of all groups.
  void (*depthwise)(const GemmProblem&, const Tile&, Scratch&);
  void (*depthwise_in_place)(const GemmProblem&, const Tile&, Scratch&);
  void (*amx_patch)(const GemmProblem&, const Tile&, Scratch&);  ///< Only AMX's bf16 target has it.
  void (*patch)(const GemmProblem&, const FilterBlock&, int64_t first_pixel, int64_t last_pixel, Scratch&);
  void (*shallow)(const GemmProblem&, const FilterBlock&, int64_t first_row, int64_t last_row, Scratch&);
  void (*planar)(const PlanarConv&, int64_t first_tile, int64_t last_tile, Scratch&);
  void (*small_planes)(const SmallPlanes&, int64_t first_block, int64_t last_block, Scratch&);
  void (*conv1d)(const Conv1dParams&, const Conv1dTile&, Scratch&);
  void (*conv1d_states)(const Conv1dParams&, int64_t channel, int channels, Scratch&);
  void (*quantize_row)(const QuantizeRowsProblem&, int64_t row, Scratch&);
  void (*rms_norm_rows)(const RmsNormProblem&, int64_t first, int64_t last, Scratch&);
  void (*group_norm_sums)(const GroupNormProblem&, const NormBlock&, GroupSums* of_block, Scratch&);
  void (*group_norm_apply)(const GroupNormProblem&, const NormBlock&, const GroupTerms* of_block, Scratch&);
  void (*transpose)(const Transposition&);
  MmaFacts mma;
};

/// Kernels for every processor that has an instruction set, and replacements for those that have dot products too.
struct InstructionSet {
  Kernels kernels;
  decltype(Kernels::blocked) blocked_int8_dot, blocked_int8_matrix, blocked_bf16_dot, blocked_bf16_matrix;
  decltype(Kernels::amx_patch) amx_patch;
};

// Only those of the build's architecture exist.
namespace avx512 {
extern const InstructionSet instruction_set;
}
namespace avx2 {
extern const InstructionSet instruction_set;
}
namespace neon {
extern const InstructionSet instruction_set;
}

}  // namespace tilewright::cpu
