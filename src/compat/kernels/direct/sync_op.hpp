// This header has moved. Programs that include it by this path still compile.
#pragma once

#include "kernels/gemm/direct/mma_sync_op.hpp"

namespace tilewright::direct {

template <class Mma>
using SyncOp = MmaSyncOp<Mma>;

}  // namespace tilewright::direct
