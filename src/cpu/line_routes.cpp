// The SIMD routes named `lines`: the operations that are not products.
#include "cpu/group_norm.hpp"
#include "cpu/routes.hpp"
#include "cpu/simd_route.hpp"
#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

class Conv1dLinesRoute final : public SimdRoute<Conv1dParams> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override {
    return {Feature::packed_sequences, Feature::circular_states, Feature::packed_updates};
  }

  void run(const Conv1dParams& params, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const int64_t tokens = params.tokens * (params.offsets.data != nullptr ? 1 : params.sequences);
    const bool along_channels = params.tokens < kernels.lanes || (params.x.row_stride == 1 && params.channels > 1);
    // Few channels at a time along tokens, so that x is still in cache when the states are taken from it.
    const int64_t step = along_channels ? kMaxConv1dChannels : kChannelUnit / 4;
    const auto channels_at = [&](int64_t channel, int64_t end) {
      return static_cast<int>(lesser(step, end - channel));
    };
    const bool split_tokens = along_channels && tokens >= kTokensToSplit;
    if (split_tokens) {
      run_ranges(tokens, static_cast<double>(params.channels) * 2, [&](int64_t first, int64_t last) {
        for (int64_t channel = 0; channel < params.channels; channel += step) {
          kernels.conv1d(params, {first, last, channel, channels_at(channel, params.channels), true}, scratch());
        }
      });
    }
    // A channel's new states come after all its outputs, which read the old ones.
    const int64_t work = split_tokens ? params.sequences : tokens + params.sequences + params.width;
    run_ranges(ceil_div(params.channels, kChannelUnit), static_cast<double>(work) * 2 * kChannelUnit,
               [&](int64_t first, int64_t last) {
                 const int64_t end = lesser(last * kChannelUnit, params.channels);
                 for (int64_t channel = first * kChannelUnit; channel < end; channel += step) {
                   const int channels = channels_at(channel, end);
                   if (!split_tokens) kernels.conv1d(params, {0, tokens, channel, channels, along_channels}, scratch());
                   kernels.conv1d_states(params, channel, channels, scratch());
                 }
               });
  }

  static constexpr int64_t kChannelUnit = 64;
  static constexpr int64_t kTokensToSplit = 1024;  ///< With fewer, tasks would spend their time loading taps.
};

class QuantizeLinesRoute final : public SimdRoute<QuantizeRowsProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {Feature::row_groups}; }

  void run(const QuantizeRowsProblem& problem, const Kernels& kernels,
           const LaunchContext& /*context*/) const override {
    run_ranges(problem.rows, static_cast<double>(problem.cols + 64), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) kernels.quantize_row(problem, row, scratch());
    });
  }
};

class NormLinesRoute final : public SimdRoute<RmsNormProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {}; }

  void run(const RmsNormProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    // Rows that share cache lines stay on one thread.
    const int64_t unit = normalizes_across_rows(problem) ? 64 : 1;
    run_ranges(ceil_div(problem.rows, unit), static_cast<double>(unit * (problem.cols + 64)),
               [&](int64_t first, int64_t last) {
                 kernels.rms_norm_rows(problem, first * unit, lesser(last * unit, problem.rows), scratch());
               });
  }
};

class GroupNormLinesRoute final : public SimdRoute<GroupNormProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] size_t workspace_bytes(const GroupNormProblem& problem) const override {
    return NormBlocks(problem).workspace_bytes();
  }

  void run(const GroupNormProblem& problem, const Kernels& kernels, const LaunchContext& context) const override {
    NormBlocks(problem).run(kernels, context.workspace);
  }
};

}  // namespace

void add_line_routes(RouteTable& table) {
  static const Conv1dLinesRoute conv1d;
  static const QuantizeLinesRoute quantize_rows;
  static const NormLinesRoute rms_norm;
  static const GroupNormLinesRoute group_norm;
  table.add(conv1d, quantize_rows, rms_norm, group_norm);
}

}  // namespace tilewright::cpu
