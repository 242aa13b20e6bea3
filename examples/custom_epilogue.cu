// Gives the Hopper kernel an element functor of its own: Gemma's soft cap on logits, cap * tanh(x / cap).
// It checks the result, and times it beside the library's product with no cap.
#include <cmath>
#include <cstdio>

#include <tilewright/tilewright.hpp>

#include "cuda/gemm/sm90/compiled_kernel.cuh"
#include "cuda/gemm/sm90/host/launch.hpp"

namespace tw = tilewright;
namespace sm90 = tilewright::cuda::sm90;

constexpr int64_t kM = 4096, kN = 32768, kK = 3584;
constexpr float kCap = 30.0F;

struct SoftCap {
  static TW_FN float apply(float x) { return (2 * kCap * tw::sigmoid_base2(x, 2 * tw::kLog2E / kCap)) - kCap; }
};

/// With a ping-pong tile, one consumer's cap runs behind the other's MMAs.
struct Capped : sm90::DefaultConfig<sm90::Tile{128, 192, sm90::kPingpong}> {
  using Epilogue = sm90::WarpEpilogue<kTile, SoftCap>;
};

namespace {

TW_FN float value_at(int64_t index) {
  const uint64_t hash = static_cast<uint64_t>(index) * 0x9E3779B97F4A7C15U;
  return static_cast<float>(static_cast<int8_t>(((hash ^ (hash >> 29)) * 0xBF58476D1CE4E5B9U) >> 56)) / 128;
}

__global__ void fill(uint16_t* data) {
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  data[index] = tw::to_bf16(value_at(index));
}

float milliseconds(const tw::Call& call) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) cudaEventCreate(&event);
  cudaEventRecord(events[0]);
  for (int i = 0; i < 4; ++i) call.run();
  cudaEventRecord(events[1]);
  cudaEventSynchronize(events[1]);
  float time = 0;
  cudaEventElapsedTime(&time, events[0], events[1]);
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  return time / 4;
}

}  // namespace

int main() {
  cudaDeviceProp card{};
  uint16_t* x = nullptr;  // One allocation holds x, the weight and y.
  if (cudaGetDeviceProperties(&card, 0) != cudaSuccess || card.major != 9 ||
      cudaMalloc(&x, 2 * (((kM + kN) * kK) + (kM * kN))) != cudaSuccess) {
    std::puts("there is no Hopper GPU with room for the matrices");
    return 77;
  }
  uint16_t* const weight = x + (kM * kK);
  uint16_t* const y = weight + (kN * kK);
  fill<<<(kM + kN) * kK / 256, 256>>>(x);

  const tw::Device device{tw::DeviceKind::cuda, 0};
  const auto view = [&](void* data, int64_t rows, int64_t cols) {
    return tw::TensorView::dense(data, tw::DType::bf16, {rows, cols}, device);
  };
  const auto rows = [](void* data, int64_t pitch) { return tw::MatrixRef{data, 0, pitch, 1, tw::DType::bf16}; };
  const tw::GemmProblem problem{
      .m = kM, .n = kN, .k = kK, .a = rows(x, kK), .w = rows(weight, kK), .epilogue = {.out = rows(y, kN)}};
  const tw::Call stock = tw::linear(view(x, kM, kK), view(weight, kN, kK), view(y, kM, kN));
  const tw::Call capped = sm90::plan_custom(sm90::compiled_kernel<Capped>(), problem, device);

  float times[2] = {};
  for (int round = -5; round < 25; ++round) {
    for (int i = 0; i < 2; ++i) times[i] += milliseconds(i == 0 ? stock : capped) * (round < 0 ? 0.0F : 1.0F / 25);
  }
  int wrong = 0;
  for (int64_t at = 0; at < kM * kN; at += 100003) {
    double sum = 0;
    for (int64_t k = 0; k < kK; ++k) sum += value_at((at / kN * kK) + k) * value_at(((kM + (at % kN)) * kK) + k);
    uint16_t bits = 0xFFFF;
    cudaMemcpy(&bits, y + at, sizeof(bits), cudaMemcpyDeviceToHost);
    const double expected = kCap * std::tanh(sum / kCap);
    wrong += std::abs(tw::from_bf16(bits) - expected) <= (std::abs(expected) / 256) + 1e-3 ? 0 : 1;
  }
  std::printf("%d sampled logits are wrong; stock %.3f ms, capped %.3f ms\n", wrong, times[0], times[1]);
  return wrong == 0 ? 0 : 1;
}
