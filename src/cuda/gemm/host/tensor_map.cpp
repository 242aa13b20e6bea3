#include "cuda/gemm/host/tensor_map.hpp"

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "cuda/launch.hpp"

namespace tilewright::cuda {
namespace {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr), name);
#endif
  if (function == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(cuTensorMapEncodeTiled)* tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  decltype(cuTensorMapEncodeIm2col)* im2col =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  int version = 0;

  Driver() { check(cudaDriverGetVersion(&version), "asking for the driver's version"); }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

/// A MapShape in the driver's terms.
struct Arguments {
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  std::array<cuuint64_t, kMostMapAxes> extents{}, strides{};
  std::array<cuuint32_t, kMostMapAxes> box{}, steps{1, 1, 1, 1, 1};
  int64_t span_bytes = 0;

  explicit Arguments(const MapShape& shape) {
    const int bytes = size_of(shape.dtype);
    if (bytes > 1) type = bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    // With this type the engine rounds fp32 to TF32; the tensor cores would truncate it.
    if (shape.dtype == DType::f32) type = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    if (shape.swizzle_bytes == 32) swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
    if (shape.swizzle_bytes == 64) swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
    if (shape.swizzle_bytes == 128) swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
    span_bytes = shape.extents[0] * bytes;
    for (int axis = 0; axis < shape.rank; ++axis) {
      extents[axis] = shape.extents[axis];
      box[axis] = shape.box[axis];
      if (axis == 0) continue;
      strides[axis - 1] = shape.extents[axis] > 1 ? shape.strides[axis] * bytes : 16;
      span_bytes += (shape.extents[axis] - 1) * shape.strides[axis] * bytes;
    }
  }
};

/// `encode` fills in the map that it is given.
template <class Encode>
TensorMap finish(const Arguments& arguments, Encode encode) {
  alignas(CUtensorMap) TensorMap map{};
  const CUresult result = encode(reinterpret_cast<CUtensorMap*>(&map));
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA refused a tensor map: error " + std::to_string(result));
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB.
  if (driver().version <= 13010 && arguments.span_bytes < (128 << 10)) map.words[1] &= ~(uint64_t{1} << 21);
  return map;
}

}  // namespace

TensorMap encode_tiled(const MapShape& shape) {
  const Arguments in(shape);
  return finish(in, [&](CUtensorMap* map) {
    return driver().tiled(map, in.type, shape.rank, const_cast<void*>(shape.data), in.extents.data(), in.strides.data(),
                          in.box.data(), in.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, in.swizzle,
                          shape.fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

TensorMap encode_im2col(const MapShape& shape, const ConvGeometry& conv) {
  Arguments in(shape);
  in.steps[1] = conv.stride_w;
  in.steps[2] = conv.stride_h;
  if (conv.is_3d()) in.steps[3] = conv.stride_d;
  const std::array lower{-conv.pad_left, -conv.pad_top, -conv.pad_front};
  const std::array upper{static_cast<int>(upper_corner(conv.width, conv.out_width, conv.pad_left, conv.stride_w)),
                         static_cast<int>(upper_corner(conv.height, conv.out_height, conv.pad_top, conv.stride_h)),
                         static_cast<int>(upper_corner(conv.depth, conv.out_depth, conv.pad_front, conv.stride_d))};
  return finish(in, [&](CUtensorMap* map) {
    return driver().im2col(map, in.type, shape.rank, const_cast<void*>(shape.data), in.extents.data(),
                           in.strides.data(), lower.data(), upper.data(), in.box[0], in.box[1], in.steps.data(),
                           CU_TENSOR_MAP_INTERLEAVE_NONE, in.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

}  // namespace tilewright::cuda
