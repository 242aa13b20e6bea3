// This header has moved. Programs that include it by this path still compile.
#pragma once

#include "kernels/gemm/direct/fma_op.hpp"
