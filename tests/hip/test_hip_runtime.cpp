// How the real HIP back end finds its runtime and its kernels. The runtime stays loaded, so tests that need to see it
// missing take a fresh process.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <variant>

#include <tilewright/tilewright.hpp>

#include "core/backend.hpp"
#include "hip/launch.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/pingpong/host/catalogue.hpp"
#include "kernels/gemm/stream/host/catalogue.hpp"
#include "runtime_model.hpp"

namespace tilewright {
namespace {

/// As PyTorch does, this loads a runtime from a folder that is on no search path.
model::HipRecord& load_model() {
  void* const library = dlopen(RUNTIME_MODEL, RTLD_NOW | RTLD_LOCAL);
  return *reinterpret_cast<model::HipRecord* (*)()>(dlsym(library, "hip_model_record"))();
}

TensorView matrix(uintptr_t place, int device, int64_t rows, int64_t cols, DType dtype = DType::bf16) {
  return TensorView::dense(std::bit_cast<void*>(place << 40), dtype, {rows, cols}, {DeviceKind::hip, device});
}

/// Returns the error, if there is one.
std::string multiply(int device, std::string_view algo = "", void* stream = nullptr, DType dtype = DType::bf16) {
  try {
    const Call call = matmul(matrix(1, device, 256, 4096, dtype), matrix(2, device, 4096, 256, dtype),
                             matrix(3, device, 256, 256, dtype), {.algo = algo});
    call.run(stream, {std::bit_cast<std::byte*>(uintptr_t{4} << 40), call.workspace_bytes()});
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

class HipLoadingDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(HipLoadingDeathTest, NeedsNoRuntimeAndFindsOneThatComesLater) {
  const auto run = [] {
    setenv("ROCM_PATH", "/nonexistent", 1);  // NOLINT(concurrency-mt-unsafe)
    std::cerr << multiply(0);
    load_model();
    std::_Exit(multiply(0).empty() ? 0 : 2);
  };
  for (const char* name : {"libamdhip64.so.6", "libamdhip64.so.7"}) {
    if (dlopen(name, RTLD_LAZY) != nullptr) GTEST_SKIP() << "this machine has ROCm";
  }
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "on device hip:0, but no HIP runtime .* import PyTorch for ROCm");
}

TEST_F(HipLoadingDeathTest, LoadsTheRuntimeUnderRocmPath) {
  const auto run = [] {
    setenv("ROCM_PATH", ROCM_MODEL, 1);  // NOLINT(concurrency-mt-unsafe)
    std::_Exit(multiply(0).empty() && !load_model().launches.empty() ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(HipLoadingDeathTest, NamesARealRuntimeThatIsTooOldAndLoadsNoSecond) {
  if (std::string_view(OLD_RUNTIME).ends_with("NOTFOUND")) GTEST_SKIP() << "the runtime of ROCm 5 is not installed";
  const auto run = [] {
    dlopen(OLD_RUNTIME, RTLD_NOW);
    setenv("ROCM_PATH", ROCM_MODEL, 1);  // NOLINT(concurrency-mt-unsafe)
    std::cerr << multiply(0);
    std::_Exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "libamdhip64.so.5 is older than ROCm 6.0");
}

class HipRuntime : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (std::ranges::count(hip::code_objects(), GetParam() == 0 ? 942 : 950, &hip::CodeObject::architecture) == 0)
      GTEST_SKIP() << "the compiler does not know this chip";
    record_.launches.clear();
  }

  model::HipRecord& record_ = load_model();
};

TEST_P(HipRuntime, LaunchesOnTheCallersStreamAndDeviceDuringACapture) {
  record_.device = 2;
  record_.is_capturing = true;
  EXPECT_EQ(multiply(GetParam(), "pingpong:128x128_split2", &record_), "");
  record_.is_capturing = false;
  const std::array names{"copy_transposed", "pingpong_kernel", "reduce_kernel"};
  ASSERT_EQ(record_.launches.size(), names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, names[i], record_.launches[i].symbol);
    EXPECT_EQ(record_.launches[i].device, GetParam());
    EXPECT_EQ(record_.launches[i].stream, &record_);
  }
  EXPECT_EQ(std::pair(record_.device, record_.capture_mode), std::pair(2, 0));
  const int modules = record_.modules;
  EXPECT_EQ(multiply(GetParam(), "direct", nullptr, DType::f32), "");
  EXPECT_EQ(record_.modules, modules);
}

TEST_P(HipRuntime, FindsEveryKernelInItsCodeObject) {
  const DeviceFacts& device = hip::backend().devices()[GetParam()];
  EXPECT_EQ(std::pair(device.architecture, device.processors), std::pair(GetParam() == 0 ? 942 : 950, 304));
  record_.device = device.index;
  const auto launch = [&](std::string_view source, std::string_view name, size_t instance) {
    hip::launch({source, name, static_cast<int>(instance)}, {1, 64}, 0, {device, nullptr, nullptr});
  };
  for (size_t i = 0; i < gpu::amd::Indices::size(); ++i) EXPECT_NO_THROW(launch("pingpong", "pingpong_kernel", i));
  for (size_t i = 0; i < gpu::kAmdStreamKinds.size(); ++i) EXPECT_NO_THROW(launch("stream", "stream_kernel", i));
  for (size_t i = 0; i < gpu::kDirectKinds.size(); ++i) EXPECT_NO_THROW(launch("general", "direct_kernel", i));
  for (size_t i = 0; i < std::variant_size_v<Job>; ++i) EXPECT_NO_THROW(launch("general", "job_kernel", i));
  for (const size_t i : {0, 1}) EXPECT_NO_THROW(launch("general", "reduce_kernel", i));
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    for (const char* name : {"quantize_kernel", "rms_norm_kernel", "rotary_kernel"})
      EXPECT_NO_THROW(launch("general", name, static_cast<size_t>(type)));
  }
  EXPECT_NO_THROW(launch("general", "top_k_kernel", 0));
  for (const char* name : {"copy_rows", "copy_transposed"}) {
    for (const size_t bytes : {1, 2, 4}) EXPECT_NO_THROW(launch("general", name, bytes));
  }
  EXPECT_THROW(launch("general", "copy_rows", 3), std::runtime_error);
}

TEST_P(HipRuntime, RefusesAnotherChipAndAMissingOne) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "not for Model (gfx1100)", multiply(2));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "the driver reports 3 such devices", multiply(3));
  EXPECT_TRUE(record_.launches.empty());
}

INSTANTIATE_TEST_SUITE_P(Cdna, HipRuntime, testing::Values(0, 1));

}  // namespace
}  // namespace tilewright
