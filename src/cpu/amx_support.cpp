#include "cpu/amx_support.hpp"

#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tilewright::cpu {
namespace {

// These number the components of the processor's saved state.
constexpr unsigned kTileConfig = 17;
constexpr unsigned kTileData = 18;

/// Without it, the first use of a tile raises SIGILL. Linux refuses it before 5.16, and if any thread's signal stack is
/// too small for the tiles.
bool request_tile_data() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023;  // Older headers lack ARCH_REQ_XCOMP_PERM.
  return syscall(SYS_arch_prctl, kRequestPermission, long{kTileData}) == 0;
#else
  return false;
#endif
}

}  // namespace

AmxSupport amx_support(uint32_t features, uint64_t xcr0, bool (*request_permission)()) {
  constexpr unsigned kBf16 = 22, kTiles = 24, kInt8 = 25;
  const auto has = [](uint64_t bits, unsigned bit) { return ((bits >> bit) & 1U) != 0; };
  if (!has(features, kTiles) || !has(xcr0, kTileConfig) || !has(xcr0, kTileData) || !request_permission()) return {};
  return {.bf16 = has(features, kBf16), .int8 = has(features, kInt8)};
}

AmxSupport amx_support() {
  unsigned features = 0;
  unsigned unused = 0;
  if (__get_cpuid_count(7, 0, &unused, &unused, &unused, &features) == 0) return {};
  uint32_t xcr0 = 0;
  asm volatile("xgetbv" : "=a"(xcr0), "=d"(unused) : "c"(0));
  return amx_support(features, xcr0, request_tile_data);
}

}  // namespace tilewright::cpu
