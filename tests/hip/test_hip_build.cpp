// The assembly of the real HIP build.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "hip/launch.hpp"
#include "kernels/gemm/pingpong/host/catalogue.hpp"
#include "kernels/gemm/stream/host/catalogue.hpp"

namespace tilewright {
namespace {

using Lines = std::vector<std::string>;

Lines assembly(const std::string& source, int architecture) {
  std::ifstream file(ASSEMBLY_DIR "/" + source + "-hip-amdgcn-amd-amdhsa-gfx" + std::to_string(architecture) + ".s");
  Lines lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

bool has(const std::string& line, std::string_view text) { return line.find(text) != std::string::npos; }

int64_t count(const Lines& lines, std::string_view text) {
  return std::ranges::count_if(lines, [&](const std::string& line) { return has(line, text); });
}

/// The first loop of a kernel that holds the instruction.
Lines main_loop(const Lines& file, const std::string& kernel, size_t instance, std::string_view instruction) {
  const std::string name = kernel + "ILi" + std::to_string(instance) + "E";
  auto line =
      std::ranges::find_if(file, [&](const std::string& text) { return text.starts_with("_Z") && has(text, name); });
  Lines loop;
  bool inside = false;
  for (; line != file.end() && !line->starts_with(".Lfunc_end"); ++line) {
    if (line->starts_with(".LBB") || line->starts_with("; %bb.")) {
      inside = has(*line, "Loop") || has(*std::next(line), "Loop");
      if (!inside && count(loop, instruction) > 0) break;
      if (!inside) loop.clear();
    }
    if (inside) loop.push_back(*line);
  }
  return loop;
}

class HipAssembly : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (std::ranges::count(hip::code_objects(), GetParam(), &hip::CodeObject::architecture) == 0) {
      GTEST_SKIP() << "the compiler does not know this chip";
    }
  }
};

TEST_P(HipAssembly, SpillsNothing) {
  for (const char* source : {"general", "pingpong", "stream"}) {
    const Lines file = assembly(source, GetParam());
    const int64_t kernels = count(file, ".amdhsa_kernel ");
    EXPECT_GT(kernels, 0);
    for (const char* clean : {".vgpr_spill_count: 0", ".sgpr_spill_count: 0", ".private_segment_fixed_size: 0"}) {
      EXPECT_EQ(count(file, clean), kernels) << source << clean;
    }
  }
}

TEST_P(HipAssembly, MultipliesWithMfmaInEachPhaseOfTheMainLoop) {
  const Lines file = assembly("pingpong", GetParam());
  const auto kinds = gpu::amd::kinds_of(GetParam());
  for (size_t instance = 0; instance < kinds.size(); ++instance) {
    SCOPED_TRACE(instance);
    const Lines loop = main_loop(file, "pingpong_kernel", instance, "s_barrier");
    EXPECT_EQ(count(loop, "s_barrier"), 8);
    EXPECT_EQ(count(loop, "s_setprio 1"), 4);
    EXPECT_GE(count(loop, "v_mfma_"), 8);
    EXPECT_EQ(count(loop, "v_mfma_scale"), 0) << "a scale of zero would multiply by 2^-127";
    if (GetParam() == gpu::amd::kCdna4 && kinds[instance].source == GemmSource::dense) {
      EXPECT_GT(count(loop, "global_load_lds_dwordx4"), 0);
      EXPECT_EQ(count(loop, "vmcnt("), 4) << "the compiler has added a wait of its own";
    }
  }
}

TEST_P(HipAssembly, StreamsWideLoadsIntoMfmaWithNoSharedMemory) {
  const Lines file = assembly("stream", GetParam());
  for (size_t instance = 0; instance < gpu::kAmdStreamKinds.size(); ++instance) {
    SCOPED_TRACE(instance);
    const Lines loop = main_loop(file, "stream_kernel", instance, "v_mfma_");
    EXPECT_GE(count(loop, "v_mfma_"), 4);
    EXPECT_GE(count(loop, "global_load_dwordx4"), 4);
    EXPECT_EQ(count(loop, "\tds_") + count(loop, "s_barrier"), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Cdna, HipAssembly, testing::Values(gpu::amd::kCdna3, gpu::amd::kCdna4));

}  // namespace
}  // namespace tilewright
