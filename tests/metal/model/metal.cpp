#include <sys/mman.h>
#include <unistd.h>

#include <Metal/Metal.hpp>
#include <algorithm>
#include <cstring>
#include <regex>
#include <stdexcept>

#include "model/machine.hpp"

NS::ProcessInfo* NS::ProcessInfo::processInfo() {
  static ProcessInfo info;
  return &info;
}

namespace MTL {
namespace {

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

void demand(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("Metal requires that ") + rule);
}

std::set<const Buffer*>& live_buffers() {
  static auto* const buffers = new std::set<const Buffer*>;
  return *buffers;
}

}  // namespace

Buffer::Buffer(void* host, size_t length)
    : own_(host == nullptr ? length : 0),
      host_(host == nullptr ? own_.data() : static_cast<uint8_t*>(host)),
      gpu_(static_cast<uint8_t*>(
               mmap(nullptr, length + (2 * page_bytes()), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) +
           page_bytes()),
      length_(length) {
  live_buffers().insert(this);
  ++controls.buffers;
  controls.largest_buffer = std::max(controls.largest_buffer, length);
}

Buffer::~Buffer() {
  munmap(gpu_ - page_bytes(), length_ + (2 * page_bytes()));
  live_buffers().erase(this);
  --controls.buffers;
}

void Buffer::map() {
  mprotect(gpu_, length_, PROT_READ | PROT_WRITE);
  std::memcpy(gpu_, host_, length_);
  before_.assign(gpu_, gpu_ + length_);
}

/// The host may meanwhile have written other bytes of these pages.
void Buffer::unmap() {
  for (size_t i = 0; i < length_; ++i) {
    if (gpu_[i] != before_[i]) host_[i] = gpu_[i];
  }
  mprotect(gpu_, length_, PROT_NONE);
}

ComputeCommandEncoder::~ComputeCommandEncoder() {
  if (!ended) std::abort();
}

void ComputeCommandEncoder::useResource(Buffer* buffer, NS::UInteger /*usage*/) {
  demand(live_buffers().contains(buffer), "a resource is a buffer");
  buffers.insert(buffer);
  is_tracked = is_tracked || buffer->tracks_hazards;
}

void ComputeCommandEncoder::setBytes(const void* bytes, NS::UInteger length, NS::UInteger index) {
  demand(index == 0 && length == shader.argument_bytes, "the argument is the kernel's own");
  argument.resize(tilewright::ceil_div(length, sizeof(uint64_t)));
  std::memcpy(argument.data(), bytes, length);
}

void ComputeCommandEncoder::dispatchThreadgroups(Size grid, Size group) {
  demand(!ended && grid.width > 0, "a dispatch has work, and an open encoder");
  demand(shared_bytes > 0 && shared_bytes % 16 == 0 && shared_bytes <= 32768, "threadgroup memory is whole and fits");
  work.emplace_back([grid, group, shader = shader, buffers = buffers, argument = argument, bytes = shared_bytes] {
    ++controls.dispatches;
    for (Buffer* buffer : buffers) demand(live_buffers().contains(buffer), "a buffer lasts until its work has run");
    for (Buffer* buffer : buffers) buffer->map();
    tilewright::model::run(
        {static_cast<int64_t>(grid.width), static_cast<int>(group.width), 32, bytes},
        [&](tilewright::ThreadId id, void* shared) { shader.run(argument.data(), shared, id.block, id.local); });
    for (Buffer* buffer : buffers) buffer->unmap();
  });
}

ComputeCommandEncoder* CommandBuffer::computeCommandEncoder() {
  demand(encoders.empty() || encoders.back()->ended, "a command buffer has one open encoder at a time");
  return encoders.emplace_back(NS::TransferPtr(new ComputeCommandEncoder)).get();
}

void CommandBuffer::commit() {
  demand(encoders.empty() || encoders.back()->ended, "encoders have ended when their commands are committed");
  state = CommandBufferStatusCommitted;
}

void CommandBuffer::waitUntilCompleted() {
  demand(state == CommandBufferStatusCommitted, "commands are committed before they are waited for");
  state = controls.gpu_fails ? CommandBufferStatusError : CommandBufferStatusCompleted;
  if (controls.gpu_fails) return;
  const auto is_unordered = [](const auto& encoder) { return !encoder->buffers.empty() && !encoder->is_tracked; };
  if (std::ranges::any_of(encoders, is_unordered)) std::ranges::reverse(encoders);
  for (const auto& encoder : encoders) {
    for (const auto& step : encoder->work) step();
  }
  for (const HandlerFunction& handler : std::exchange(handlers, {})) handler(this);
}

Buffer* Device::newBuffer(const void* pages, NS::UInteger length, NS::UInteger /*options*/,
                          std::nullptr_t /*deallocator*/) {
  const bool whole_pages = (reinterpret_cast<uintptr_t>(pages) | length) % page_bytes() == 0;
  if (!whole_pages || controls.refuses_host_pages) return nullptr;
  return new Buffer(const_cast<void*>(pages), length);
}

Library* Device::newLibrary(const NS::String* source, const CompileOptions* options, NS::Error** error) {
  static const std::regex instantiation(
      R"re(\ntemplate \[\[host_name\("(\w+)"\)\]\] \[\[kernel\]\] decltype\(entry<(.+)>\) entry<\2>;\n)re");
  ++controls.compilations;
  const std::string last_line = source->text.substr(source->text.rfind("\ntemplate"));
  std::smatch match;
  std::regex_match(last_line, match, instantiation);
  const tilewright::model::Shader shader = tilewright::model::find_shader(match.str(2));
  const bool too_old = last_line.find("TensorOp") != std::string::npos && options->version < LanguageVersion4_0;
  const bool too_new = controls.tensor_ops_fail && options->version >= LanguageVersion4_0;
  if (controls.compiler_fails || too_new || shader.run == nullptr || options->fast_math || too_old) {
    *error = NS::AutoreleasePool::add(new NS::Error("the model's compiler error"));
    return nullptr;
  }
  auto* const library = new Library;
  library->shader = shader;
  library->host_name = match.str(1);
  return library;
}

NS::Array* CopyAllDevices() {
  auto* const all = new NS::Array;
  all->objects.push_back(NS::TransferPtr(new Device));
  return all;
}

}  // namespace MTL

/// The Python tests reach these through ctypes.
extern "C" [[gnu::visibility("default")]] MTL::Controls* metal_model_controls() { return &MTL::controls; }
extern "C" [[gnu::visibility("default")]] void metal_model_stop_tracking(MTL::Buffer* buffer) {
  buffer->tracks_hazards = false;
}
