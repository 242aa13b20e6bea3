// The AMX op with each instruction replaced by its definition, and AVX2 around it.
#pragma once

namespace tilewright::cpu {

/// Adds the targets "model_amx_bf16" and "model_amx_int8". The processor must have AVX2.
void offer_amx_model();

}  // namespace tilewright::cpu
