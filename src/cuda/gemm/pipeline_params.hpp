// The sizes of the pipeline in pipeline.cuh, which the host chooses.
#pragma once

namespace tilewright::cuda {

inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = 8;

/// The full barriers come first, and then the empty ones.
inline constexpr int kPipelineBarrierBytes = 2 * kMaxStages * kBarrierBytes;

struct PipelineParams {
  int stages = 0;
  int stage_bytes = 0;           ///< A stage holds one k-tile of every operand, each at its loader's offset.
  int pdl_trigger_distance = 0;  ///< The next kernel may start this many k-tiles before a CTA's last load.
};

}  // namespace tilewright::cuda
