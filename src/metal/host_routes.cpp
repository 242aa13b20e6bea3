#include "metal/host_routes.hpp"

#include "core/planner.hpp"
#include "metal/loan.hpp"

namespace tilewright::metal {
namespace {

constexpr Loan::Access kWritten = Loan::Access::write;

void add_operands(Loan& loan, GemmProblem& problem) {
  const ConvGeometry& conv = problem.conv;
  if (problem.is_conv) {
    loan.add(problem.a.data, size_of(problem.a.dtype),
             {{problem.batch, problem.a.batch_stride},
              {conv.images, conv.image_stride},
              {conv.depth, conv.frame_stride},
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
  if (problem.is_packed) loan.use_kept(packed.codes);
  const auto add_table = [&](auto*& table, int64_t bytes) {
    loan.add(table, 1, {{problem.weight_batch(), packed.expert_bytes}, {bytes, 1}});
  };
  const FormatInfo format = info_of(packed.format);
  add_table(packed.codes, packed.n * row_pitch(packed.k, format) * format.bits / 8);
  add_table(packed.group_words, 4 * group_word_count(packed));
  add_table(packed.group_scales, packed.n * packed.k / format.group_size);
  add_table(packed.block_scales, 4 * ceil_div(packed.n, kScaleBlock) * ceil_div(packed.k, kScaleBlock));
  loan.add(problem.a_block_scales, 1, problem.m, ceil_div(problem.k, kScaleBlock));
  loan.add(problem.w_block_scales, 1, ceil_div(problem.n, kScaleBlock), ceil_div(problem.k, kScaleBlock));
  EpilogueParams& epilogue = problem.epilogue;
  loan.add(epilogue.out, problem.batch, problem.m, problem.out_cols(), kWritten);
  loan.add(epilogue.residual, problem.batch, problem.m, problem.out_cols());
  loan.add(epilogue.row_scale, problem.batch, problem.m);
  for (VectorRef* vector : {&epilogue.col_scale, &epilogue.bias}) loan.add(*vector, problem.weight_batch(), problem.n);
}

void add_operands(Loan& loan, QuantizeRowsProblem& problem) {
  loan.add(problem.x, 1, problem.rows, problem.cols);
  loan.add(problem.q, 1, problem.rows, problem.cols, kWritten);
  loan.add(problem.scale, sizeof(float),
           {{problem.rows, problem.scale_stride},
            {ColumnGroups{problem.cols, problem.group_size}.count(), problem.scale_group_stride}},
           kWritten);
}

void add_operands(Loan& loan, Conv1dParams& params) {
  const int64_t batch = params.offsets.data != nullptr ? 1 : params.sequences;
  loan.add(params.x, batch, params.channels, params.tokens);
  loan.add(params.out, batch, params.channels, params.tokens, kWritten);
  loan.add(params.weight, 1, params.channels, params.width);
  loan.add(params.states, params.slots, params.channels, params.state_length, kWritten);
  loan.add(params.bias, 1, params.channels);
  loan.add(params.offsets, params.sequences + 1);
  for (IndexRef* indices :
       {&params.read_slots, &params.write_slots, &params.has_initial_state, &params.ring_positions, &params.accepted})
    loan.add(*indices, params.sequences);
}

void add_rows(Loan& loan, RowsRef& rows, const RowAxes& axes, int64_t cols, Loan::Access access = Loan::Access::read) {
  const auto axis = [&](int index) { return Loan::Axis{axes.extents[index], rows.strides[index]}; };
  loan.add(rows.data, size_of(rows.dtype),
           {axis(6), axis(5), axis(4), axis(3), axis(2), axis(1), axis(0), {cols, rows.col_stride}}, access);
}

void add_operands(Loan& loan, RmsNormProblem& problem) {
  for (RowsRef* rows : {&problem.x, &problem.residual}) add_rows(loan, *rows, problem.axes, problem.cols);
  for (RowsRef* rows : {&problem.out, &problem.sum}) add_rows(loan, *rows, problem.axes, problem.cols, kWritten);
  loan.add(problem.weight, 1, problem.cols);
}

void add_operands(Loan& loan, GroupNormProblem& problem) {
  loan.add(problem.x, problem.batch, problem.pixels, problem.channels);
  loan.add(problem.out, problem.batch, problem.pixels, problem.channels, kWritten);
  for (VectorRef* vector : {&problem.weight, &problem.bias}) loan.add(*vector, 1, problem.channels);
}

void add_operands(Loan& loan, RotaryProblem& problem) {
  for (Heads* heads : {&problem.q, &problem.k}) {
    const auto add = [&](MatrixRef& matrix, int64_t head_stride, Loan::Access access) {
      loan.add(matrix.data, size_of(matrix.dtype),
               {{problem.batch, matrix.batch_stride},
                {problem.tokens, matrix.row_stride},
                {heads->count, head_stride},
                {problem.cols, matrix.col_stride}},
               access);
    };
    add(heads->in, heads->in_head_stride, Loan::Access::read);
    add(heads->out, heads->out_head_stride, kWritten);
    loan.add(heads->weight, 1, problem.cols);
  }
  for (MatrixRef* angles : {&problem.cos, &problem.sin}) loan.add(*angles, problem.batch, problem.tokens, problem.cols);
}

void add_operands(Loan& loan, TopKProblem& problem) {
  add_rows(loan, problem.logits, problem.axes, problem.cols);
  for (RowsRef* rows : {&problem.weights, &problem.ids}) add_rows(loan, *rows, problem.axes, problem.k, kWritten);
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
    Queue queue;
    loan.lend_to(queue);
    const auto& selection = plan.settings<Selection<Problem>>();
    selection.route->launch(lent, selection.plan, {devices().front(), &queue, workspace});
    queue.wait();
    loan.take_back();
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
  table.add(host_route<RmsNormProblem>(), host_route<GroupNormProblem>(), host_route<RotaryProblem>(),
            host_route<TopKProblem>());
}

}  // namespace tilewright::metal
