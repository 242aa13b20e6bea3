#include "ops/gemm_sequence.hpp"

#include <algorithm>
#include <deque>

#include "ops/gemm_work.hpp"

namespace tilewright {
namespace {

class GemmSequence final : public Work {
 public:
  GemmSequence(std::vector<GemmCall> calls, Target target, std::string_view algo, Prologue prologue)
      : Work(target), calls_(std::move(calls)), prologue_(std::move(prologue)) {
    const auto names = static_cast<size_t>(std::ranges::count(algo, '+')) + 1;
    require(names == 1 || names == calls_.size(), "algo '", algo, "' must name one product, or all ",
            std::ssize(calls_));
    for (const GemmCall& call : calls_) {
      const size_t end = algo.find('+');
      const GemmWork& product = products_.emplace_back(call, target, algo.substr(0, end));
      product_bytes_ = std::max(product_bytes_, product.workspace_bytes());
      if (end != std::string_view::npos) algo.remove_prefix(end + 1);
    }
  }

  [[nodiscard]] size_t workspace_bytes() const override { return prologue_.bytes + product_bytes_; }

  [[nodiscard]] Explanation explain() const override {
    Explanation all{.algos = products_.front().explain().algos, .workspace_bytes = workspace_bytes()};
    if (prologue_.launch) all.staged.emplace_back(kRoleNames[prologue_.role]);
    for (const GemmWork& product : products_) {
      const Explanation own = product.explain();
      all.algo += (all.algo.empty() ? "" : "+") + own.algo;
      std::erase_if(all.algos, [&](const std::string& name) { return std::ranges::count(own.algos, name) == 0; });
      for (const std::string& name : own.staged) {
        if (std::ranges::count(all.staged, name) == 0) all.staged.push_back(name);
      }
    }
    const std::string first = products_.front().algo();
    if (std::ranges::all_of(products_, [&](const GemmWork& other) { return other.algo() == first; })) all.algo = first;
    return all;
  }

  void launch(const LaunchContext& context) const override {
    if (prologue_.launch) prologue_.launch(*target().backend, context);
    for (size_t index = 0; index < calls_.size(); ++index) {
      GemmCall call = calls_[index];
      if (auto& operand = call.operands[prologue_.role]; operand && prologue_.launch) {
        const uint64_t offset = address_of(operand->view.data) - address_of(Prologue::placeholder());
        operand->view.data = context.workspace + offset;
      }
      products_[index].launch(call, context.after(prologue_.bytes));
    }
  }

 private:
  std::vector<GemmCall> calls_;
  Prologue prologue_;
  std::deque<GemmWork> products_;
  size_t product_bytes_ = 0;
};

}  // namespace

std::byte* Prologue::placeholder() {
  return reinterpret_cast<std::byte*>(kWorkspaceAlignment);  // NOLINT(performance-no-int-to-ptr)
}

std::shared_ptr<const Work> sequence_work(std::vector<GemmCall> calls, Device device, std::string_view algo,
                                          Prologue prologue) {
  return std::make_shared<GemmSequence>(std::move(calls), Target::of(device), algo, std::move(prologue));
}

}  // namespace tilewright
