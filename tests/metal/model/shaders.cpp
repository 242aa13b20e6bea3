// The shipped shader bundle as C++17, with every kernel that the runtime can ask for.
// With CHECK_ADDRESS_SPACES, clang refuses any pointer that passes from one space to another.
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include <map>
#include <metal_stdlib>

// NOLINTBEGIN(bugprone-reserved-identifier): these are Metal's keywords
#define __METAL_VERSION__ 400
#ifdef CHECK_ADDRESS_SPACES
#define device __attribute__((address_space(1)))
#define threadgroup __attribute__((address_space(3)))
#else
#define device
#define threadgroup
#endif
#define thread
#define constant
#define always_inline  // It would only slow the host's compiler.
// NOLINTEND(bugprone-reserved-identifier)

// The library's copy of these headers is compiled differently, so this one needs names of its own.
namespace shader {
#include "shaders.metal"

template <class Kernel>
void run(const void* argument, void* shared, uint32_t block, uint32_t local) {
  entry<Kernel>(static_cast<uint64_t*>(const_cast<void*>(argument)), (threadgroup uint4*)shared, block, local);
}

#define KERNEL(...)                                                 \
  {                                                                 \
    #__VA_ARGS__, { run<__VA_ARGS__>, sizeof(__VA_ARGS__::Params) } \
  }
#define DIRECT(op, input, source, index) KERNEL(Direct<op, DType::input, GemmSource::source, index>)
#define DENSE(op, input) DIRECT(op, input, dense, int32_t), DIRECT(op, input, dense, int64_t)
#define FLOAT(op, input) DENSE(op, input), DIRECT(op, input, conv, int64_t), DIRECT(op, input, aligned_conv, int64_t)
#define STAGED(op, input)                                                              \
  KERNEL(Staged<op, DType::input, 64, 32>), KERNEL(Staged<op, DType::input, 128, 64>), \
      KERNEL(Staged<op, DType::input, 128, 256>)
#define HALF(op, input) \
  FLOAT(op, input), DIRECT(op, input, packed, int64_t), DIRECT(op, input, block_scaled, int64_t), STAGED(op, input)

::tilewright::model::Shader find(std::string_view kernel) {
  static const std::map<std::string_view, ::tilewright::model::Shader> shaders = {
      HALF(SimdgroupOp<float>, bf16),
      HALF(SimdgroupOp<float>, f16),
      FLOAT(SimdgroupOp<float>, f32),
      DENSE(SimdgroupOp<int32_t>, i8),
      DIRECT(SimdgroupOp<float>, e4m3, dense, int64_t),
      DIRECT(SimdgroupOp<float>, e4m3, dense_blocks, int64_t),
      HALF(TensorOp<DType::bf16>, bf16),
      HALF(TensorOp<DType::f16>, f16),
      DENSE(TensorOp<DType::i8>, i8),
      DIRECT(TensorOp<DType::f16>, e4m3, dense, int64_t),
      DIRECT(TensorOp<DType::f16>, e4m3, dense_blocks, int64_t),
      DIRECT(TensorOp<DType::f32>, f32, dense, int64_t),
      KERNEL(DenseStream<DType::bf16, 1>),
      KERNEL(DenseStream<DType::f16, 1>),
#define STREAMS(name, Definition) \
  KERNEL(PackedStream<DType::bf16, 2, formats::Definition>), KERNEL(PackedStream<DType::f16, 2, formats::Definition>),
      TW_FOR_EACH_FORMAT(STREAMS) KERNEL(Gemv<DType::bf16, false>),
      KERNEL(Gemv<DType::bf16, true>),
      KERNEL(Gemv<DType::f16, false>),
      KERNEL(Gemv<DType::f16, true>),
      KERNEL(Reduce<float>),
      KERNEL(Reduce<int32_t>),
      KERNEL(Quantize<DType::bf16>),
      KERNEL(Quantize<DType::f16>),
      KERNEL(Quantize<DType::f32>),
      KERNEL(Normalize<DType::bf16>),
      KERNEL(Normalize<DType::f16>),
      KERNEL(Normalize<DType::f32>),
      KERNEL(Rotate<DType::bf16>),
      KERNEL(Rotate<DType::f16>),
      KERNEL(Rotate<DType::f32>),
      KERNEL(TopK),
      KERNEL(CopyRows<1>),
      KERNEL(CopyRows<2>),
      KERNEL(CopyRows<4>),
      KERNEL(Transpose<1>),
      KERNEL(Transpose<2>),
      KERNEL(Transpose<4>),
#define JOB(name) KERNEL(ForEach<name>),
      TW_FOR_EACH_JOB(JOB) KERNEL(ForEach<direct::ExpandWeight<DType::bf16>>),
      KERNEL(ForEach<direct::ExpandWeight<DType::f16>>),
  };
  const auto found = shaders.find(kernel);
  return found != shaders.end() ? found->second : ::tilewright::model::Shader{};
}

}  // namespace shader

tilewright::model::Shader tilewright::model::find_shader(std::string_view kernel) { return shader::find(kernel); }
