// The kernels that need sm_89, which is why they are compiled apart. Later cards get their PTX.
#include "cuda/gemm/pingpong.cuh"

namespace tilewright::cuda {

PingpongKernel find_fp8_pingpong_kernel(int instance) { return find_pingpong_kernel<true>(instance); }

}  // namespace tilewright::cuda
