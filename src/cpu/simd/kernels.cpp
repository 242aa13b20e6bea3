// Compiled once for each instruction set.
#include "cpu/kernels.hpp"

#include "cpu/simd/amx_patch.hpp"
#include "cpu/simd/blocked.hpp"
#include "cpu/simd/conv1d.hpp"
#include "cpu/simd/depthwise.hpp"
#include "cpu/simd/depthwise_in_place.hpp"
#include "cpu/simd/group_norm.hpp"
#include "cpu/simd/patch.hpp"
#include "cpu/simd/planar.hpp"
#include "cpu/simd/quantize.hpp"
#include "cpu/simd/rms_norm.hpp"
#include "cpu/simd/small_planes.hpp"
#include "cpu/simd/stream.hpp"
#include "cpu/simd/transpose.hpp"

#ifdef TW_HAS_AMX
#include "cpu/simd/isa/amx.hpp"
#endif

namespace tilewright::cpu::TILEWRIGHT_TARGET {

extern constinit const InstructionSet instruction_set{
    .kernels = {.lanes = kLanes,
                .panel_vectors = kPanelVectors,
                .blocked = blocked,
                .stream = stream,
                .depthwise = depthwise,
                .depthwise_in_place = depthwise_in_place,
                .patch = patch,
                .shallow = shallow,
                .planar = planar,
                .small_planes = small_planes,
                .conv1d = conv1d_tile,
                .conv1d_states = conv1d_states,
                .quantize_row = quantize_row,
                .rms_norm_rows = rms_norm_rows,
                .group_norm_sums = group_norm_sums,
                .group_norm_apply = group_norm_apply,
                .transpose = transpose},
    .blocked_int8_dot = blocked_with<Int8DotOp>,
#ifdef TW_HAS_INT8_MATRIX
    .blocked_int8_matrix = blocked_with<Int8MatrixOp>,
#elif defined(TW_HAS_AMX)
    .blocked_int8_matrix = blocked_with<AmxOp<TileUnit, DType::i8>>,
#endif
#ifdef TW_HAS_BF16_DOT
    .blocked_bf16_dot = blocked_with<Bf16DotOp>,
#endif
#ifdef TW_HAS_AMX
    .blocked_bf16_matrix = blocked_with<AmxOp<TileUnit, DType::bf16>>,
    .amx_patch = amx_patch<AmxOp<TileUnit, DType::bf16>>,
#endif
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
