// Compiled once for each SIMD target, which the build names in HWY_BASELINE_TARGETS.
#include "cpu/kernels.hpp"

#include "cpu/simd/blocked.hpp"
#include "cpu/simd/conv1d.hpp"
#include "cpu/simd/depthwise.hpp"
#include "cpu/simd/quantize.hpp"
#include "cpu/simd/rms_norm.hpp"
#include "cpu/simd/stream.hpp"

namespace tilewright::cpu {

constinit const Kernels TILEWRIGHT_KERNELS{.target = TILEWRIGHT_TARGET,
                                           .lanes = HWY_NAMESPACE::kLanes,
                                           .panel_vectors = HWY_NAMESPACE::kPanelVectors,
                                           .blocked = HWY_NAMESPACE::blocked,
                                           .stream = HWY_NAMESPACE::stream,
                                           .depthwise = HWY_NAMESPACE::depthwise,
                                           .conv1d = HWY_NAMESPACE::conv1d_tile,
                                           .conv1d_states = HWY_NAMESPACE::conv1d_states,
                                           .quantize_row = HWY_NAMESPACE::quantize_row,
                                           .rms_norm_rows = HWY_NAMESPACE::rms_norm_rows};

}  // namespace tilewright::cpu
