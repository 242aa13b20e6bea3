#include "cpu/targets.hpp"

#include <vector>

#if defined(TILEWRIGHT_SIMD_X86)
#include <cpuid.h>

#include "cpu/amx_support.hpp"
#elif defined(TILEWRIGHT_SIMD_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tilewright::cpu {
namespace {

[[maybe_unused]] Target with_dot_product(std::string_view name, const InstructionSet& set, DType type) {
  Target target{name, set.kernels, type};
  target.kernels.blocked = type == DType::i8 ? set.blocked_int8_dot : set.blocked_bf16_dot;
  return target;
}

#if defined(TILEWRIGHT_SIMD_X86)

/// Older compilers have no name for this feature.
bool has_avx_vnni() {
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & 16U) != 0;
}

std::vector<Target> find_targets() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return {};
  std::vector<Target> found;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    const InstructionSet& set = avx512::instruction_set;
    const AmxSupport amx = amx_support();
    if (amx.bf16)
      found.push_back(amx_target("amx_bf16", set.kernels, DType::bf16, set.blocked_bf16_matrix, set.amx_patch));
    if (amx.int8) found.push_back(amx_target("amx_int8", set.kernels, DType::i8, set.blocked_int8_matrix));
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(with_dot_product("avx512_vnni", set, DType::i8));
    found.push_back({"avx512", set.kernels});
    if (__builtin_cpu_supports("avx512bf16")) {
      // It has twice the rate of fp32 on AMD's cores, and half of it on Intel's.
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(),
                   with_dot_product("avx512_bf16", set, DType::bf16));
    }
  }
  if (has_avx_vnni()) found.push_back(with_dot_product("avx_vnni", avx2::instruction_set, DType::i8));
  found.push_back({"avx2", avx2::instruction_set.kernels});
  return found;
}

#elif defined(TILEWRIGHT_SIMD_NEON)

std::vector<Target> find_targets() {
#if defined(__linux__)
  const bool has_int8 = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  const bool has_matrix = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  const bool has_bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
#if defined(__ARM_FEATURE_DOTPROD)
  const bool has_int8 = true;
#else
  const bool has_int8 = false;
#endif
  const bool has_matrix = false;
  const bool has_bf16 = false;
#endif
  const InstructionSet& set = neon::instruction_set;
  std::vector<Target> found;
  if (has_matrix) {
    found.push_back({"neon_i8mm", set.kernels, DType::i8});
    found.back().kernels.blocked = set.blocked_int8_matrix;
  }
  if (has_int8) found.push_back(with_dot_product("neon_dot", set, DType::i8));
  if (has_bf16) found.push_back(with_dot_product("neon_bf16", set, DType::bf16));
  found.push_back({"neon", set.kernels});
  return found;
}

#else

std::vector<Target> find_targets() { return {}; }

#endif

std::vector<Target>& all_targets() {
  static std::vector<Target> found = find_targets();
  return found;
}

}  // namespace

std::span<const Target> targets() { return all_targets(); }

void add_target(const Target& target) { all_targets().push_back(target); }

Target amx_target(std::string_view name, const Kernels& kernels, DType type, decltype(Kernels::blocked) blocked,
                  decltype(Kernels::amx_patch) patch) {
  Target target{name, kernels, type};
  target.kernels.lanes = kAmxSide;
  target.kernels.panel_vectors = 2;
  target.kernels.blocked = blocked;
  target.kernels.amx_patch = patch;
  // An instruction multiplies 16 x 16 words by 16 rows in 16 cycles.
  target.kernels.mma = {
      .strip_lines = 2 * kAmxSide, .per_word = 4 / size_of(type), .vectors_per_cycle = 16, .is_amx = true};
  return target;
}

}  // namespace tilewright::cpu
