#include "runtime_model.hpp"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <utility>

#include "hip/api.hpp"

namespace {

using tilewright::hip::Status;

struct Chip {
  const char* target;
  unsigned machine;  ///< This is its EF_AMDGPU_MACH in an ELF header.
  size_t shared_bytes;
};
constexpr std::array kChips = {Chip{"gfx942:sramecc+:xnack-", 0x4C, 65536},
                               Chip{"gfx950:sramecc+:xnack-", 0x4F, 163840}, Chip{"gfx1100", 0x41, 65536}};
constexpr std::array kErrors = {"no error", "no binary for this GPU", "no such symbol", "not permitted while capturing",
                                "the kernel did not run"};

/// A code object, and the address of a kernel's descriptor once that is loaded at zero.
struct Place {
  const void* image;
  uint64_t descriptor;
};

using Runner = bool (*)(const char* symbol, const void* image, uint64_t descriptor, unsigned blocks, unsigned threads,
                        unsigned shared_bytes, const void* argument);

tilewright::model::HipRecord record;
std::map<const void*, Place> places;
Runner runner = nullptr;

template <class T>
const T* at(const void* image, size_t offset) {
  return reinterpret_cast<const T*>(static_cast<const char*>(image) + offset);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

tilewright::model::HipRecord* hip_model_record() { return &record; }

/// scripts/emulate_amd.py has each launch passed to an emulator.
void hip_model_run_with(Runner function) { runner = function; }

Status hipGetDevicePropertiesR0600(tilewright::hip::DeviceProperties* properties, int device) {
  *properties = {.name = {"Model"}, .shared_bytes = kChips.at(device).shared_bytes, .compute_units = 304};
  std::ranges::copy(std::string_view(kChips.at(device).target), properties->target.begin());
  return 0;
}

Status hipGetDeviceCount(int* count) {
  *count = kChips.size();
  return 0;
}

Status hipGetDevice(int* device) {
  *device = record.device;
  return 0;
}

Status hipSetDevice(int device) {
  record.device = device;
  return 0;
}

Status hipGetLastError() { return 0; }
const char* hipGetErrorString(Status status) { return kErrors.at(status); }

Status hipThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, record.capture_mode);
  return 0;
}

Status hipModuleLoadData(void** module, const void* image) {
  if (record.is_capturing && record.capture_mode != tilewright::hip::kRelaxedCapture) return 3;
  const Elf64_Ehdr& header = *at<Elf64_Ehdr>(image, 0);
  constexpr int kCodeObjectV5 = 3;
  if (header.e_machine != EM_AMDGPU || header.e_type != ET_DYN || header.e_ident[EI_ABIVERSION] != kCodeObjectV5 ||
      (header.e_flags & 0xFFU) != kChips.at(record.device).machine) {
    return 1;
  }
  ++record.modules;
  *module = const_cast<void*>(image);
  return 0;
}

/// A function's handle is the name of its kernel descriptor.
Status hipModuleGetFunction(void** function, void* module, const char* name) {
  const Elf64_Ehdr& header = *at<Elf64_Ehdr>(module, 0);
  const std::span sections(at<Elf64_Shdr>(module, header.e_shoff), header.e_shnum);
  const Elf64_Shdr& table = *std::ranges::find(sections, SHT_DYNSYM, &Elf64_Shdr::sh_type);
  for (const Elf64_Sym& symbol : std::span(at<Elf64_Sym>(module, table.sh_offset), table.sh_size / sizeof(Elf64_Sym))) {
    const char* const found = at<char>(module, sections[table.sh_link].sh_offset + symbol.st_name);
    if (found != std::string(name) + ".kd") continue;
    *function = const_cast<char*>(found);
    places[found] = {module, symbol.st_value};
    return 0;
  }
  return 2;
}

Status hipModuleLaunchKernel(void* function, unsigned blocks, unsigned /*y*/, unsigned /*z*/, unsigned threads,
                             unsigned /*y*/, unsigned /*z*/, unsigned shared_bytes, void* stream, void** arguments,
                             void** /*extra*/) {
  const auto* const symbol = static_cast<const char*>(function);
  record.launches.push_back({record.device, symbol, stream});
  if (runner == nullptr) return 0;
  const auto [image, descriptor] = places.at(function);
  return runner(symbol, image, descriptor, blocks, threads, shared_bytes, *arguments) ? 0 : 4;
}

Status hipMemcpyAsync(void* host, const void* device, size_t bytes, int /*kind*/, void* /*stream*/) {
  std::memcpy(host, device, bytes);
  return 0;
}

Status hipStreamSynchronize(void* /*stream*/) { return 0; }
}
#pragma GCC visibility pop
