#include "kernels/conv1d/host/route.hpp"

#include "core/alignment.hpp"
#include "core/backend.hpp"
#include "core/counted_route.hpp"
#include "kernels/common/visit_type.hpp"

namespace tilewright::gpu {
namespace {

using conv1d::ChannelChunk;
using conv1d::OneChannel;

constexpr std::array kRunTokens = {8, 16, 32, 64, 128};
constexpr int kUsualRun = 32;

/// Runs are shortened until there are this many threads, which is about what a large GPU holds at once.
constexpr int64_t kEnoughThreads = 1 << 16;

/// Threads, tokens and channels are counted in 32 bits, with room for steps past the end.
constexpr int64_t kMostIndices = 1 << 29;

/// So many channels of a 16-bit state fill the 32 bytes that memory moves at least.
constexpr int64_t kChannelsTogether = conv1d::StreamChannelFirst<DType::bf16>::kGroupRows;

constexpr int kWidestWave = 64;

int64_t batch_of(const Conv1dParams& conv) { return conv.offsets.data != nullptr ? 1 : conv.sequences; }

bool has_channel_chunks(const MatrixRef& matrix, DType dtype, int64_t batch, int64_t columns) {
  return matrix.dtype == dtype && matrix.row_stride == 1 && is_aligned(matrix.data, kChunkBytes) &&
         keeps_alignment(matrix.col_stride, columns, dtype) && keeps_alignment(matrix.batch_stride, batch, dtype);
}

bool tokens_have_chunks(const Conv1dParams& conv) {
  const DType dtype = conv.x.dtype;
  return size_of(dtype) == 2 && conv.channels % ChannelChunk<DType::bf16>::kCount == 0 &&
         has_channel_chunks(conv.x, dtype, batch_of(conv), conv.tokens) &&
         has_channel_chunks(conv.out, dtype, batch_of(conv), conv.tokens);
}

bool states_have_chunks(const Conv1dParams& conv) {
  return conv.states.data == nullptr || has_channel_chunks(conv.states, conv.x.dtype, conv.slots, conv.state_length);
}

bool is_channel_first(const Conv1dParams& conv) {
  return conv.x.col_stride == 1 && conv.out.col_stride == 1 && conv.x.dtype == conv.out.dtype &&
         conv.tokens * size_of(conv.x.dtype) >= kChunkBytes;
}

template <class Make>
Job with_channels(bool in_chunks, DType dtype, const Make& make) {
  if (!in_chunks) return make(OneChannel{});
  return visit_type<DType::bf16, DType::f16>(dtype, [&](auto type) { return make(ChannelChunk<type.value>{}); });
}

bool streams(const Conv1dParams& conv) { return conv.tokens > conv1d::kSlidingHalo; }
int64_t roles_pitch(const Conv1dParams& conv) { return round_up(conv.tokens, conv1d::TokenRoles::kAlignment); }

template <class Channels>
conv1d::SequenceEdges<Channels> edges_of(const Conv1dParams& conv) {
  const bool packed = conv.offsets.data != nullptr;
  const int64_t units = conv.channels / Channels::kCount;
  // In packed rows, the edges of one channel lie nearer to each other than to those of the next channel.
  const int64_t together = packed && is_channel_first(conv) ? lesser(units, kChannelsTogether) : units;
  const bool may_be_dead = packed || conv.read_slots.data != nullptr || conv1d::rolls_back(conv);
  return {conv, FastDivmod::of(together), FastDivmod::of(greater<int64_t>(conv.sequences, 1)),
          static_cast<int32_t>(round_up(units, together) * conv.sequences),
          static_cast<int32_t>(may_be_dead && !streams(conv) ? batch_of(conv) * conv.tokens : 0)};
}

Job edge_job(const Conv1dParams& conv) {
  return with_channels(tokens_have_chunks(conv) && states_have_chunks(conv), conv.x.dtype,
                       [&]<class Channels>(Channels /*unused*/) -> Job { return edges_of<Channels>(conv); });
}

Job channel_last_job(const Conv1dParams& conv, conv1d::TokenRoles roles, int run_tokens) {
  return with_channels(tokens_have_chunks(conv), conv.x.dtype, [&]<class Channels>(Channels /*unused*/) -> Job {
    return conv1d::StreamChannelLast<Channels>{conv,
                                               roles,
                                               FastDivmod::of(conv.channels / Channels::kCount),
                                               FastDivmod::of(ceil_div(conv.tokens, run_tokens)),
                                               static_cast<int32_t>(batch_of(conv)),
                                               run_tokens};
  });
}

Job channel_first_job(const Conv1dParams& conv, conv1d::TokenRoles roles, int run_tokens) {
  const int64_t threads = ceil_div(conv.tokens, run_tokens);
  const int64_t first_edge_thread = round_up(kChannelsTogether * threads, kWidestWave);
  const int64_t group_edges = kChannelsTogether * (conv.offsets.data != nullptr ? conv.sequences : 1);
  return visit_float_type(conv.x.dtype, [&](auto type) -> Job {
    return conv1d::StreamChannelFirst<type.value>{
        .edges = edges_of<OneChannel>(conv),
        .roles = roles,
        .threads = FastDivmod::of(threads),
        .channels = FastDivmod::of(conv.channels),
        .group_threads = FastDivmod::of(first_edge_thread + round_up(group_edges, kWidestWave)),
        .first_edge_thread = static_cast<int32_t>(first_edge_thread),
        .group_edges = static_cast<int32_t>(group_edges),
        .rows = static_cast<int32_t>(batch_of(conv) * conv.channels)};
  });
}

class SlidingRoute final : public CountedRoute<Conv1dParams> {
 public:
  SlidingRoute() : CountedRoute(kRunTokens) {}

  [[nodiscard]] std::string_view name() const override { return "sliding"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override {
    return {Feature::packed_sequences, Feature::circular_states, Feature::packed_updates, Feature::rollback};
  }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& conv,
                                                 const DeviceFacts& /*device*/) const override {
    if (conv.width > conv1d::kSlidingTaps) return "it needs a width of at most 4";
    const auto fits = [](int64_t a, int64_t b) { return a <= kMostIndices / greater<int64_t>(b, 1); };
    const bool all_fit = fits(batch_of(conv) * conv.tokens, conv1d::kThreadsPerDeadToken) &&
                         fits(conv.sequences, round_up(conv.channels, kChannelsTogether)) &&
                         fits(batch_of(conv) * (ceil_div(conv.tokens, kRunTokens.front()) + (streams(conv) ? 8 : 0)),
                              round_up(conv.channels, kChannelsTogether));
    return all_fit ? "" : "its indices are 32-bit";
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const Backend& backend = backend_for(context.device.kind);
    if (streams(conv)) {
      const conv1d::TokenRoles roles{reinterpret_cast<uint8_t*>(context.workspace), FastDivmod::of(roles_pitch(conv))};
      const int run_tokens = plan.settings<int>();
      backend.for_each(conv1d::FindRoles{conv, roles, static_cast<int32_t>(batch_of(conv))}, context);
      if (is_channel_first(conv)) return backend.for_each(channel_first_job(conv, roles, run_tokens), context);
      backend.for_each(channel_last_job(conv, roles, run_tokens), context);
    }
    backend.for_each(edge_job(conv), context);
  }

 private:
  [[nodiscard]] size_t workspace_bytes(const Conv1dParams& conv, int /*count*/) const override {
    return streams(conv) ? batch_of(conv) * roles_pitch(conv) : 0;
  }

  [[nodiscard]] int usual_count(const Conv1dParams& conv) const override {
    const int64_t units = conv.channels / (tokens_have_chunks(conv) ? ChannelChunk<DType::bf16>::kCount : 1);
    int run = kUsualRun;
    while (run > kRunTokens.front() && batch_of(conv) * ceil_div(conv.tokens, run) * units < kEnoughThreads) run /= 2;
    return run;
  }
};

}  // namespace

const Conv1dRoute& sliding_conv1d_route() {
  static const SlidingRoute route;
  return route;
}

}  // namespace tilewright::gpu
