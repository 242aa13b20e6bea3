// Choosing the MMA op. Apple does not promise where a lane's elements lie in a fragment, so each op proves
// itself before its first use.
#include <atomic>
#include <iostream>
#include <mutex>
#include <set>
#include <stdexcept>

#include "kernels/gemm/host/launch.hpp"
#include "metal/kernels.hpp"

namespace tilewright::metal {
namespace {

/// Ragged, and deeper than any op's k tile.
constexpr int kRows = 69;
constexpr int kCols = 45;
constexpr int kDepth = 77;
constexpr int kPitch = 80;

using Values = int (*)(int row, int k);

struct Trial {
  const char* name;
  Values a, w;
};

int identity(int row, int k) { return row == k ? 1 : 0; }

/// With the identity for A, each output spells the row or the k of the weight element that reached it.
constexpr std::array kTrials = {
    Trial{"the layout of fragment rows", identity, [](int row, int /*k*/) { return row; }},
    Trial{"the layout of fragment columns", identity, [](int /*row*/, int k) { return k; }},
    Trial{"a small product", [](int row, int k) { return (((row * 7) + (k * k)) % 13) - 6; },
          [](int row, int k) { return (((row * row) + (k * 5)) % 11) - 5; }},
};

MatrixRef upload(Queue& queue, DType dtype, int rows, Values values) {
  const SharedMemory memory = queue.allocate(static_cast<size_t>(rows) * kPitch * size_of(dtype));
  for (int index = 0; index < rows * kPitch; ++index) {
    const int value = values(index / kPitch, index % kPitch);
    if (dtype == DType::i8) {
      memory.host[index] = static_cast<std::byte>(value);
    } else {
      store_float(memory.host, dtype, index, static_cast<float>(value));
    }
  }
  return {.data = memory.gpu, .row_stride = kPitch, .col_stride = 1, .dtype = dtype};
}

void attempt(const Trial& trial, const gpu::DirectKind& kind, const std::string& op, const DeviceFacts& device) {
  Queue queue;
  const SharedMemory out = queue.allocate(sizeof(float) * kRows * kCols);
  const GemmProblem problem{.m = kRows,
                            .n = kCols,
                            .k = kDepth,
                            .a = upload(queue, kind.input, kRows, trial.a),
                            .w = upload(queue, kind.input, kCols, trial.w),
                            .epilogue = {.out = {.data = out.gpu, .row_stride = kCols, .col_stride = 1}}};
  const GemmParams params = gpu::gemm_params(problem, {.rows = direct::kTile, .lines = direct::kTile});
  dispatch_direct(queue, kernel_name(kind, op), params, 1U << (params.grid.row_bits + params.grid.col_bits));
  queue.wait();
  for (int index = 0; index < kRows * kCols; ++index) {
    int expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += trial.a(index / kCols, k) * trial.w(index % kCols, k);
    const float got = load_float(out.host, DType::f32, index);
    if (got == static_cast<float>(expected)) continue;
    throw std::runtime_error("the Metal back end does not run, because " + op + " failed its check of " + trial.name +
                             " on " + device.name + ": element (" + std::to_string(index / kCols) + ", " +
                             std::to_string(index % kCols) + ") is " + std::to_string(got) + ", not " +
                             std::to_string(expected) +
                             ". On M5, TILEWRIGHT_METAL_TENSOR_OPS=0 selects the kernels of M1 to M4");
  }
}

void verify(const gpu::DirectKind& kind, const std::string& op, const DeviceFacts& device) {
  static std::mutex mutex;
  static std::set<std::string> verified;
  const std::scoped_lock lock(mutex);
  if (verified.contains(op)) return;
  const gpu::DirectKind dense{.input = kind.operand(), .narrow = !kind.tf32, .tf32 = kind.tf32};
  for (const Trial& trial : kTrials) attempt(trial, dense, op, device);
  verified.insert(op);
}

std::atomic<bool> tensor_ops_compile = true;

}  // namespace

std::string op_name(const gpu::DirectKind& kind, const DeviceFacts& device) {
  if (device.architecture == kTensorArchitecture && tensor_ops_compile && !kind.needs_full_fp32()) {
    return "TensorOp<" + type_name(kind.operand()) + ">";
  }
  return kind.input == DType::i8 ? "SimdgroupOp<int32_t>" : "SimdgroupOp<float>";
}

void with_mma_op(const gpu::DirectKind& kind, const DeviceFacts& device,
                 const std::function<void(const std::string&)>& dispatch) {
  const std::string op = op_name(kind, device);
  try {
    verify(kind, op, device);
    dispatch(op);
  } catch (const CompileError& error) {
    if (!op.starts_with("TensorOp")) throw;
    if (tensor_ops_compile.exchange(false)) {
      std::cerr << "tilewright: warning: this system does not compile the shaders for M5's tensor operations, so those "
                   "of M1 to M4 are used. TILEWRIGHT_METAL_TENSOR_OPS=0 skips the attempt. "
                << error.what() << '\n';
    }
    with_mma_op(kind, device, dispatch);
  }
}

}  // namespace tilewright::metal
