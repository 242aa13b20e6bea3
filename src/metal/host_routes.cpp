#include "metal/host_routes.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "core/planner.hpp"
#include "metal/runtime.hpp"

namespace tilewright::metal {
namespace {

struct Axis {
  int64_t extent, stride;
};

/// Collects a problem's pointers, then turns them into GPU addresses.
class Loan {
 public:
  template <class T>
  void add(T*& pointer, int element_bytes, std::initializer_list<Axis> axes) {
    if (pointer == nullptr) return;
    const auto address = std::bit_cast<int64_t>(pointer);
    int64_t first = address;
    int64_t end = address + element_bytes;
    for (const Axis axis : axes) {
      if (axis.extent == 0) return;
      (axis.stride < 0 ? first : end) += (axis.extent - 1) * axis.stride * element_bytes;
    }
    ranges_.push_back({first / page_ * page_, round_up(end, page_),
                       [&pointer, address](int64_t shift) { pointer = std::bit_cast<T*>(address + shift); }});
  }

  void add(MatrixRef& matrix, int64_t batch, int64_t rows, int64_t cols) {
    add(matrix.data, size_of(matrix.dtype),
        {{batch, matrix.batch_stride}, {rows, matrix.row_stride}, {cols, matrix.col_stride}});
  }

  void add(VectorRef& vector, int64_t batch, int64_t count) {
    add(vector.data, size_of(vector.dtype), {{batch, vector.batch_stride}, {count, vector.stride}});
  }

  void add(IndexRef& indices, int64_t count) { add(indices.data, size_of(indices.dtype), {{count, indices.stride}}); }

  /// Operands that share a page share a buffer.
  void lend_to(Queue& queue) {
    std::ranges::sort(ranges_, {}, &Range::first);
    for (auto range = ranges_.begin(); range != ranges_.end();) {
      const int64_t first = range->first;
      int64_t end = range->end;
      auto next = range;
      for (; next != ranges_.end() && next->first < end; ++next) end = greater(end, next->end);
      const std::byte* const gpu = queue.share({std::bit_cast<std::byte*>(first), static_cast<size_t>(end - first)});
      for (; range != next; ++range) range->move(std::bit_cast<int64_t>(gpu) - first);
    }
  }

 private:
  struct Range {
    int64_t first, end;
    std::function<void(int64_t)> move;
  };

  int64_t page_ = sysconf(_SC_PAGESIZE);
  std::vector<Range> ranges_;
};

void add_operands(Loan& loan, GemmProblem& problem) {
  const ConvGeometry& conv = problem.conv;
  if (problem.is_conv) {
    loan.add(problem.a.data, size_of(problem.a.dtype),
             {{problem.batch, problem.a.batch_stride},
              {conv.images, conv.image_stride},
              {conv.height, conv.row_stride},
              {conv.width, conv.pixel_stride},
              {conv.channels, 1}});
  } else {
    loan.add(problem.a, problem.batch, problem.a_rows(), problem.k);
  }
  loan.add(problem.groups.offsets, sizeof(int32_t), {{problem.groups.count + 1, 1}});
  loan.add(problem.groups.sources, sizeof(int32_t), {{problem.m, 1}});
  loan.add(problem.w, problem.weight_batch(), problem.n, problem.k);
  PackedRef& packed = problem.packed;
  const int64_t experts = problem.weight_batch();
  const int64_t words_apart = packed.expert_bytes / size_of(DType::f32);
  loan.add(packed.codes, 1,
           {{packed.n * row_pitch(packed.k, info_of(packed.format)) * info_of(packed.format).bits / 8, 1},
            {experts, packed.expert_bytes}});
  loan.add(packed.group_words, sizeof(uint32_t), {{group_word_count(packed), 1}, {experts, words_apart}});
  loan.add(packed.group_scales, 1,
           {{packed.n * packed.k / info_of(packed.format).group_size, 1}, {experts, packed.expert_bytes}});
  loan.add(packed.block_scales, sizeof(float),
           {{ceil_div(packed.n, kScaleBlock) * ceil_div(packed.k, kScaleBlock), 1}, {experts, words_apart}});
  loan.add(problem.a_block_scales, 1, problem.m, ceil_div(problem.k, kScaleBlock));
  loan.add(problem.w_block_scales, 1, ceil_div(problem.n, kScaleBlock), ceil_div(problem.k, kScaleBlock));
  EpilogueParams& epilogue = problem.epilogue;
  for (MatrixRef* matrix : {&epilogue.out, &epilogue.residual})
    loan.add(*matrix, problem.batch, problem.m, problem.out_cols());
  loan.add(epilogue.row_scale, problem.batch, problem.m);
  for (VectorRef* vector : {&epilogue.col_scale, &epilogue.bias}) loan.add(*vector, experts, problem.n);
}

void add_operands(Loan& loan, QuantizeRowsProblem& problem) {
  for (MatrixRef* matrix : {&problem.x, &problem.q}) loan.add(*matrix, 1, problem.rows, problem.cols);
  loan.add(problem.scale, sizeof(float),
           {{problem.rows, problem.scale_stride},
            {ColumnGroups{problem.cols, problem.group_size}.count(), problem.scale_group_stride}});
}

void add_operands(Loan& loan, Conv1dParams& params) {
  const int64_t batch = params.offsets.data != nullptr ? 1 : params.sequences;
  for (MatrixRef* matrix : {&params.x, &params.out}) loan.add(*matrix, batch, params.channels, params.tokens);
  loan.add(params.weight, 1, params.channels, params.width);
  loan.add(params.states, params.slots, params.channels, params.state_length);
  loan.add(params.bias, 1, params.channels);
  loan.add(params.offsets, params.sequences + 1);
  for (IndexRef* indices : {&params.read_slots, &params.write_slots, &params.has_initial_state, &params.ring_positions})
    loan.add(*indices, params.sequences);
}

/// Its variants are the Metal device's own `algo` names. Its plan is the selection of one of them.
template <class Problem>
class HostRoute final : public Route<Problem> {
 public:
  explicit HostRoute(std::span<const Route<Problem>* const> routes) : routes_(routes) {}

  [[nodiscard]] std::string_view name() const override { return "metal"; }

  [[nodiscard]] Features features() const override {
    Features all;
    for (const Route<Problem>* route : routes_) all = all | route->features();
    return all;
  }

  [[nodiscard]] bool is_preferred(const Problem& /*problem*/, const DeviceFacts& /*cpu*/) const override {
    return false;
  }

  [[nodiscard]] std::string_view why_unsupported(const Problem& /*problem*/,
                                                 const DeviceFacts& /*cpu*/) const override {
    return devices().empty() ? "it needs an Apple GPU and macOS 14 or later" : "";
  }

  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts& /*cpu*/, std::string_view variant) const override {
    const Selection<Problem> selection = planner(problem).choose(variant);
    return {selection.plan.workspace_bytes(), selection};
  }

  [[nodiscard]] std::vector<std::string> variants(const Problem& problem, const DeviceFacts& /*cpu*/) const override {
    return planner(problem).algos();
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    return plan.settings<Selection<Problem>>().algo();
  }

  void launch(const Problem& problem, const Plan& plan, const LaunchContext& context) const override {
    Problem lent = problem;
    std::byte* workspace = context.workspace;
    Loan loan;
    add_operands(loan, lent);
    loan.add(workspace, 1, {{static_cast<int64_t>(plan.workspace_bytes()), 1}});
    // A Queue drops what it has not committed, so after an error nothing runs on memory that the caller may free.
    Queue queue(nullptr);
    loan.lend_to(queue);
    const auto& selection = plan.settings<Selection<Problem>>();
    selection.route->launch(lent, selection.plan, {devices().front(), &queue, workspace});
    queue.wait();
  }

 private:
  [[nodiscard]] Planner<Problem> planner(const Problem& problem) const {
    return {.routes = routes_, .forms = {&problem, 1}, .device = devices().front()};
  }

  std::span<const Route<Problem>* const> routes_;
};

template <class Problem>
const Route<Problem>& host_route() {
  static const HostRoute<Problem> route(backend().routes().of<Problem>());
  return route;
}

}  // namespace

void add_host_routes(RouteTable& table) {
  table.add(host_route<GemmProblem>(), host_route<QuantizeRowsProblem>(), host_route<Conv1dParams>());
}

}  // namespace tilewright::metal
