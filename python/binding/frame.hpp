// One call from Python: its tensors, its allocations and its stream.
#pragma once

#include <memory>
#include <vector>

#include "core/buffer_stream.hpp"
#include "dlpack.hpp"
#include "values.hpp"

namespace tilewright::python {

/// What is known of one Python tensor type: see tilewright/_frameworks.py.
struct Framework {
  nb::handle adapter;
  nb::handle empty;
  const dlpack::ExchangeApi* exchange = nullptr;
  bool stream_ordered = false;
  bool is_mutable = false;
  bool has_fp8 = true;
  bool is_torch = false;
  bool is_dry_run = false;
  bool is_metadata = false;
};

class Frame {
 public:
  /// Results, scratch memory and the stream come from the framework and device of the call's first tensor. That tensor
  /// may come inside a DryRun.
  Frame(std::string_view name, nb::handle first);

  [[nodiscard]] const TensorView& first() const { return first_view_; }

  /// False if the tensors are only TensorMetadata.
  [[nodiscard]] bool has_memory() const { return !framework_->is_metadata; }

  TensorView read(std::string_view name, nb::handle tensor);
  OptionalView read_optional(std::string_view name, nb::handle tensor);
  TensorView write(std::string_view name, nb::handle tensor);

  /// Takes bytes as `dtype` if that is E4M3, and the call's framework has no such type.
  [[nodiscard]] TensorView typed(TensorView view, DType dtype) const;

  /// Leaves the tensor in `result`, which must outlive the frame's call: `given`, or a new one if that is None.
  Output output(nb::object& result, nb::handle given = nb::none());

  /// Leaves a new tensor in `result`, and returns its view.
  TensorView allocate(nb::object& result, const TensorView& layout);

  /// In a dry run, this records the call's plan and runs nothing.
  void run(const Call& call);

 private:
  TensorView argument(std::string_view name, nb::handle tensor, bool writes);
  TensorView torch_argument(std::string_view name, nb::handle tensor, const Framework& framework, bool writes);
  TensorView described(std::string_view name, nb::handle metadata);
  TensorView view_of(std::string_view name, nb::handle tensor, const Framework& framework, bool writes);
  TensorView exported(std::string_view name, nb::handle tensor, const Framework& framework, bool writes);
  TensorView in_buffer(std::string_view name, const dlpack::Tensor& tensor, const Framework& framework);

  nb::handle first_;
  const Framework* framework_;
  nb::handle dry_run_;
  void* stream_ = nullptr;
  ProducerQueue producer_{};
  std::unique_ptr<BufferStream> buffers_;  ///< Only a call on Metal buffers has it.
  bool waits_ = false;                     ///< The call waits for its work if a tensor's library would not.
  int64_t described_ = 0;
  std::vector<nb::object> kept_;     ///< These capsules and copies own memory that the call uses.
  std::vector<nb::handle> written_;  ///< It holds only PyTorch tensors.
  TensorView first_view_;
};

}  // namespace tilewright::python
