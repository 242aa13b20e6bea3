// This header has moved. Programs that include it by this path still compile.
#pragma once

#include "kernels/gemm/host/launch.hpp"
