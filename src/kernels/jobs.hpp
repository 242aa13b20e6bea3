// The list of jobs. Every back end's `for_each` runs all of them, so a new job needs no change to a back end.
#pragma once

#include "kernels/conv/fold_filter.hpp"
#include "kernels/conv1d/edge_job.hpp"
#include "kernels/conv1d/jobs.hpp"
#include "kernels/conv1d/stream_jobs.hpp"
#include "kernels/experts/row_jobs.hpp"
#include "kernels/experts/sort_jobs.hpp"
#include "kernels/formats/group_jobs.hpp"
#include "kernels/formats/packing_jobs.hpp"
#include "kernels/formats/quantize_jobs.hpp"
#include "kernels/group_norm/jobs.hpp"
#include "kernels/rows/jobs.hpp"

// clang-format off
#define TW_FOR_EACH_JOB(X)                                   \
  X(Conv1dOutputs) X(Conv1dNewStates) X(Conv1dLastTokens) X(conv1d::FindRoles) \
  X(conv1d::StreamChannelFirst<DType::bf16>) X(conv1d::StreamChannelFirst<DType::f16>) \
  X(conv1d::StreamChannelFirst<DType::f32>) X(conv1d::StreamChannelLast<conv1d::OneChannel>) \
  X(conv1d::StreamChannelLast<conv1d::ChannelChunk<DType::bf16>>) \
  X(conv1d::StreamChannelLast<conv1d::ChannelChunk<DType::f16>>) X(conv1d::SequenceEdges<conv1d::OneChannel>) \
  X(conv1d::SequenceEdges<conv1d::ChannelChunk<DType::bf16>>) \
  X(conv1d::SequenceEdges<conv1d::ChannelChunk<DType::f16>>) \
  X(RowMaxima) X(QuantizeElements) X(QuantizeGroups)         \
  X(FindNonFinite) X(FindOverflow) X(MultiplyScales)       \
  X(PackFragments) X(RowMaxScales) X(UnpackBytes) X(Dequantize) \
  X(FindLargeZeroPoint) X(FindUnevenGroup) X(FindGroupOverflow) X(SortByGroup) \
  X(PackGroupWords) X(PackGroupedRows) X(UnpackGroups) X(GatherColumns) \
  X(SortFewPairs) X(CountPairs) X(ScanChunks) X(ScanExperts) X(PlacePairs) \
  X(ClampOffsets) X(ZeroUngroupedRows) X(GatherRows) X(CombineSlots) \
  X(NormalizeRows) X(RotateHeads) X(SelectTopK) X(FoldFilter) \
  X(moments::SumRuns<moments::Element>) X(moments::NormalizeRuns<moments::Element>) \
  X(moments::SumRuns<moments::ChunkOf<DType::bf16>>) X(moments::NormalizeRuns<moments::ChunkOf<DType::bf16>>) \
  X(moments::SumRuns<moments::ChunkOf<DType::f16>>) X(moments::NormalizeRuns<moments::ChunkOf<DType::f16>>) \
  X(moments::SumRuns<moments::ChunkOf<DType::f32>>) X(moments::NormalizeRuns<moments::ChunkOf<DType::f32>>) \
  X(moments::MergeParts) X(moments::FinishChannels)
// clang-format on
