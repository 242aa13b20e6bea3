// Compiled once for each SIMD target.
#include "cpu/kernels.hpp"

#include "cpu/simd/blocked.hpp"
#include "cpu/simd/conv1d.hpp"
#include "cpu/simd/depthwise.hpp"
#include "cpu/simd/quantize.hpp"
#include "cpu/simd/rms_norm.hpp"
#include "cpu/simd/stream.hpp"

namespace tilewright::cpu {

constinit const Kernels TILEWRIGHT_KERNELS{.target = TILEWRIGHT_TARGET_NAME,
                                           .lanes = TILEWRIGHT_TARGET::kLanes,
                                           .panel_vectors = TILEWRIGHT_TARGET::kPanelVectors,
                                           .blocked = TILEWRIGHT_TARGET::blocked,
                                           .stream = TILEWRIGHT_TARGET::stream,
                                           .depthwise = TILEWRIGHT_TARGET::depthwise,
                                           .conv1d = TILEWRIGHT_TARGET::conv1d_tile,
                                           .conv1d_states = TILEWRIGHT_TARGET::conv1d_states,
                                           .quantize_row = TILEWRIGHT_TARGET::quantize_row,
                                           .rms_norm_rows = TILEWRIGHT_TARGET::rms_norm_rows};

}  // namespace tilewright::cpu
