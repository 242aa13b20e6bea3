// Every kernel of the Metal back end. The runtime appends one instantiation of `entry` to this source for each
// pipeline. The bundle of which this is the end starts by including metal_stdlib.
#include "kernels/copy/strided_copy.hpp"
#include "kernels/gemm/split_k_reduce.hpp"
#include "kernels/gemm/stream/body.hpp"
#include "kernels/jobs.hpp"
#include "kernels/quantize/one_pass.hpp"
#include "kernels/rows/rms_norm.hpp"
#include "kernels/rows/rotary.hpp"
#include "kernels/rows/top_k.hpp"
#include "metal/shaders/gemv.hpp"
#include "metal/shaders/launch_shape.hpp"
#include "metal/shaders/staged.hpp"
#include "metal/shaders/stream_op.metal"
#include "metal/shaders/tensor_op.metal"

namespace tilewright::apple {

struct Gpu {
  static TW_FN void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
  static TW_FN void pdl_wait() {}
  static TW_FN void wait_then_release() {}
  static TW_FN void prefetch(const device void* /*address*/) {}
  static TW_FN int uniform(int value) { return value; }
  static TW_FN Chunk load_once(const device void* address) { return load_words<4>(address); }
  static TW_FN float sum_over_lanes(float value) { return metal::simd_sum(value); }
};

template <class Op, DType Input, GemmSource Source, class Index>
struct Direct {
  using Params = GemmParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* /*shared*/) {
    direct::body<direct::Parts<Op, Input, Source, Index>>(params, id);
  }
};

template <class Op, DType Input, int Rows, int Depth>
struct Staged {
  using Params = GemmParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    direct::staged_body<Gpu, Op, Input, Rows, Depth>(params, id, static_cast<threadgroup uint32_t*>(shared));
  }
};

template <DType Input, class Loader, int Fragments>
struct Stream {
  using Params = stream::Params;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    stream::body<stream::Parts<Gpu, StreamOp<Input>, Loader, StreamOp<Input>::kTokens, Fragments>>(
        params, id, static_cast<threadgroup float*>(shared));
  }
};

template <DType Input, int Fragments>
using DenseStream = Stream<Input, stream::DenseLoader<Gpu, StreamOp<Input>, Input>, Fragments>;

template <DType Input, int Fragments, class Format>
using PackedStream = Stream<Input, stream::RowsLoader<Gpu, StreamOp<Input>, Format>, Fragments>;

template <DType Input, bool Packed>
struct Gemv {
  using Params = GemmParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* /*shared*/) {
    gemv::body<Gpu, Input, Packed>(params, id);
  }
};

template <class Acc>
struct Reduce {
  using Params = reduce::Params;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    reduce::body<Gpu, Acc>(params, id, static_cast<threadgroup reduce::Scratch*>(shared));
  }
};

template <int Bytes>
struct CopyRows {
  using Params = strided_copy::Params;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* /*shared*/) {
    strided_copy::rows<Gpu, Bytes>(params, id);
  }
};

template <int Bytes>
struct Transpose {
  using Params = strided_copy::Params;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    strided_copy::transpose<Gpu, Bytes>(params, id, static_cast<threadgroup strided_copy::Tile<Bytes>*>(shared));
  }
};

template <DType Type>
struct Quantize {
  using Params = quantize::Params;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    quantize::body<Gpu, Type>(params, id, static_cast<threadgroup quantize::Scratch*>(shared));
  }
};

template <DType Type>
struct Normalize {
  using Params = rows::NormParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    rows::rms_norm<Gpu, Type>(params, id, static_cast<threadgroup rows::Sums*>(shared));
  }
};

template <DType Type>
struct Rotate {
  using Params = rows::RotaryParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    rows::rotary<Gpu, Type>(params, id, static_cast<threadgroup rows::Sums*>(shared));
  }
};

struct TopK {
  using Params = rows::TopKParams;
  static TW_FN void run(const thread Params& params, ThreadId id, threadgroup void* shared) {
    rows::top_k<Gpu>(params, id, static_cast<threadgroup rows::TopKScratch*>(shared));
  }
};

template <class Job>
struct ForEach {
  using Params = Job;
  static TW_FN void run(const thread Params& job, ThreadId id, threadgroup void* /*shared*/) {
    const int64_t count = job.count();
    for (int64_t index = (int64_t{id.block} * kJobThreads) + id.local; index < count;
         index += kMostJobBlocks * kJobThreads)
      job(index);
  }
};

}  // namespace tilewright::apple

using namespace tilewright;
using namespace tilewright::apple;

/// The argument is the host's struct, byte for byte. Its pointers are GPU addresses. Metal gives `shared` index 0.
template <class Kernel>
[[kernel]] void entry(constant uint64_t* argument [[buffer(0)]], threadgroup uint4* shared,
                      uint32_t block [[threadgroup_position_in_grid]], uint32_t local [[thread_index_in_threadgroup]]) {
  const typename Kernel::Params params = *reinterpret_cast<constant typename Kernel::Params*>(argument);
  Kernel::run(params, ThreadId{block, local}, shared);
}
