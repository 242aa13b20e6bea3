// Stands in for the pipeline and for TMA's instructions, and records what a loader asks of them.
#pragma once

#include <array>
#include <vector>

#include "cuda/gemm/cluster.hpp"

struct int4 {
  int x, y, z, w;
};

namespace tilewright {

namespace model {

struct Im2colLoad {
  const void* map;
  std::vector<int> start;  ///< It runs from the channel to the image.
  std::array<int, 3> tap_offsets;
  uint32_t address;
  int expected_bytes;
};

inline Im2colLoad last_load;

}  // namespace model

namespace cuda {

struct Stage {
  uint32_t data, full_barrier;
};

}  // namespace cuda

namespace ptx {

struct TmaDst {
  uint32_t address, barrier;
  uint16_t peers;
};

inline bool elect_sync() { return true; }
inline void prefetch_tensormap(const void* /*map*/) {}
inline void mbarrier_arrive_expect_tx(uint32_t /*barrier*/, int bytes) { model::last_load.expected_bytes = bytes; }

inline void tma_load_im2col(const void* map, int4 at, uint16_t right, uint16_t down, TmaDst to) {
  model::last_load = {map, {at.x, at.y, at.z, at.w}, {right, down, 0}, to.address, model::last_load.expected_bytes};
}

inline void tma_load_im2col(const void* map, int4 at, int image, uint16_t right, uint16_t down, uint16_t back,
                            TmaDst to) {
  tma_load_im2col(map, at, right, down, to);
  model::last_load.start.push_back(image);
  model::last_load.tap_offsets[2] = back;
}

}  // namespace ptx
}  // namespace tilewright
