#include "ops/gemm_sequence.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "ops/gemm_work.hpp"

namespace tilewright {
namespace {

class GemmSequence final : public Work {
 public:
  GemmSequence(std::vector<GemmCall> calls, Target target, std::string_view algo, Intermediates intermediates)
      : Work(target), calls_(std::move(calls)), intermediates_(std::move(intermediates)) {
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

  [[nodiscard]] size_t workspace_bytes() const override { return intermediates_.bytes + product_bytes_; }

  [[nodiscard]] Explanation explain() const override {
    Explanation all{.algos = products_.front().explain().algos, .workspace_bytes = workspace_bytes()};
    for (int role = 0; role < kRoles; ++role) {
      if (intermediates_.staging.has(role)) all.staged.emplace_back(kRoleNames[role]);
    }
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
    for (const auto& step : intermediates_.before) step(*target().backend, context);
    for (size_t index = 0; index < calls_.size(); ++index) {
      GemmCall call = calls_[index];
      for (int role = 0; role < kRoles; ++role) {
        if (auto& operand = call.operands[role]; operand && intermediates_.staging.has(role))
          operand->view.data = Intermediates::resolve(operand->view.data, context);
      }
      products_[index].launch(call, context.after(intermediates_.bytes));
    }
    for (const auto& step : intermediates_.after) step(*target().backend, context);
  }

 private:
  std::vector<GemmCall> calls_;
  Intermediates intermediates_;
  std::deque<GemmWork> products_;
  size_t product_bytes_ = 0;
};

}  // namespace

std::byte* Intermediates::add(Role role, size_t size) {
  staging.roles |= 1U << role;
  const size_t offset = std::exchange(bytes, bytes + round_up(size, kWorkspaceAlignment));
  return reinterpret_cast<std::byte*>(kWorkspaceAlignment + offset);  // NOLINT(performance-no-int-to-ptr)
}

std::byte* Intermediates::resolve(const void* placeholder, const LaunchContext& context) {
  return context.workspace + (address_of(placeholder) - kWorkspaceAlignment);
}

std::shared_ptr<const Work> sequence_work(std::vector<GemmCall> calls, Device device, std::string_view algo,
                                          Intermediates intermediates) {
  return std::make_shared<GemmSequence>(std::move(calls), Target::of(device), algo, std::move(intermediates));
}

}  // namespace tilewright
