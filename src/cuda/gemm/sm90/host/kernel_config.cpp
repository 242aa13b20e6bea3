#include "cuda/gemm/sm90/host/kernel_config.hpp"

#include <algorithm>
#include <charconv>
#include <stdexcept>

namespace tilewright::hopper {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, by the driver for each block

struct Setting {
  std::string_view name;
  int KernelConfig::* member;
  int least, most;
};

constexpr std::array kSettings = {
    Setting{"p", &KernelConfig::cluster_p, 1, 4},
    Setting{"q", &KernelConfig::cluster_q, 1, 2},
    Setting{"k", &KernelConfig::cluster_k, 1, kMaxCluster},
    Setting{"splits", &KernelConfig::splits, 1, 1024},
    Setting{"stages", &KernelConfig::stages, 2, kMaxStages},
    Setting{"band", &KernelConfig::band, 1, 1024},
    Setting{"blocks", &KernelConfig::blocks, 1, 65536},
    Setting{"prefetch", &KernelConfig::prefetch, 0, 1024},
    Setting{"lead", &KernelConfig::lead, 0, 65536},
    Setting{"streams", &KernelConfig::streams, 0, 1},
};

std::string name_of(const Tile& tile, int width) {
  std::string name = std::to_string(tile.rows) + "x" + std::to_string(width);
  if (tile.swapped()) name += tile.decodes() ? "-packed" : "-swapped";
  if (tile.pingpong()) name += "-pingpong";
  if (tile.promotes()) name += "-promoted";
  return name;
}

int width_of(const KernelConfig& choice) { return choice.width == kOpen ? kTiles[choice.tile].width : choice.width; }

KernelConfig parse_tile(std::string_view name) {
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles[index];
    if (!name.starts_with(std::to_string(tile.rows))) continue;
    for (int width = tile.narrowest(); width <= tile.width; width += 8) {
      if (name == name_of(tile, width)) return {.tile = index, .width = width};
    }
  }
  throw std::invalid_argument("there is no such tile");
}

void apply_setting(KernelConfig& choice, std::string_view text) {
  const size_t equals = text.find('=');
  const auto* setting = std::ranges::find(kSettings, text.substr(0, equals), &Setting::name);
  if (setting != kSettings.end() && equals != std::string_view::npos) {
    int& value = choice.*setting->member;
    const auto [end, error] = std::from_chars(text.begin() + equals + 1, text.end(), value);
    if (error == std::errc{} && end == text.end() && value >= setting->least && value <= setting->most) return;
  }
  throw std::invalid_argument("'" + std::string(text) + "' is not a valid setting");
}

std::string_view split_objection(const KernelConfig& choice, const ProblemKey& shape, const DerivedSizes& layout) {
  const int64_t parts = int64_t{choice.cluster_k} * choice.splits;
  if (parts == 1) return {};
  if (shape.batch_invariant) return "a batch-invariant call does not split k";
  if (layout.tile.pingpong()) return "ping-pong tiles do not split k";
  if (parts > layout.steps) return "there are more splits than steps";
  if (choice.splits > 1 && (shape.type == DType::i8 || !shape.can_defer)) return "only clusters can split this k";
  if (layout.units * choice.cluster_size() >= int64_t{1} << 30) return "there are too many splits";
  return {};
}

}  // namespace

std::string name_of(const KernelConfig& choice) {
  std::string name = name_of(kTiles[choice.tile], width_of(choice));
  for (const Setting& setting : kSettings) {
    if (choice.*setting.member == KernelConfig{}.*setting.member) continue;
    name.append(",").append(setting.name).append("=").append(std::to_string(choice.*setting.member));
  }
  return name;
}

KernelConfig parse_choice(std::string_view name) {
  size_t comma = name.find(',');
  KernelConfig choice = parse_tile(name.substr(0, comma));
  while (comma != std::string_view::npos) {
    name.remove_prefix(comma + 1);
    comma = name.find(',');
    apply_setting(choice, name.substr(0, comma));
  }
  return choice;
}

DerivedSizes::DerivedSizes(const ProblemKey& shape, const KernelConfig& choice)
    : tile(kTiles[choice.tile]),
      width(width_of(choice)),
      uses_workspace_split_k(shape.must_defer || choice.splits > 1) {
  const int64_t weight_rows = shape.gated && !uses_workspace_split_k ? round_up(shape.n, 16) : shape.n;
  p_extent = tile.swapped() ? weight_rows : shape.m;
  q_extent = tile.swapped() ? shape.m : weight_rows;
  p_units = ceil_div(p_extent, tile.rows * choice.cluster_p);
  q_units = ceil_div(q_extent, width * choice.cluster_q);
  units = p_units * q_units * shape.batch * choice.splits;
  step_k = kRowBytes / size_of(shape.type) * tile.depth();
  tap_steps = ceil_div(shape.tap_k, step_k);
  steps = tap_steps * shape.taps;
  p_bytes =
      tile.rows / kBlockRows * (tile.decodes() ? tile.depth() * fragments::block_bytes(shape.format) : kBlockBytes);
  q_bytes = width * kRowBytes * tile.depth();
  stage_bytes = round_up(q_bytes + p_bytes, 1024);
}

int DerivedSizes::most_stages(const ProblemKey& shape, int ctas_per_sm) const {
  const int available = ((shape.shared_bytes + kReservedBytes) / ctas_per_sm) - kReservedBytes;
  return std::min((available - tile.fixed_bytes()) / stage_bytes, kMaxStages);
}

/// Clusters that split k pass their sums through the ring.
int DerivedSizes::fewest_stages(const KernelConfig& choice) const {
  const int slots = ceil_div(tile.warpgroups_per_tile() * 4, choice.cluster_k) * (choice.cluster_k - 1);
  return std::max(ceil_div(slots * tile.warp_sum_bytes(width), stage_bytes), 2);
}

int resident_blocks(const ProblemKey& shape, int cluster_size, int ctas_per_sm) {
  return shape.clusters.at(cluster_size) * cluster_size * ctas_per_sm;
}

std::string_view why_invalid(const KernelConfig& choice, const ProblemKey& shape) {
  const Tile& tile = kTiles[choice.tile];
  if (tile.decodes() != shape.packed || tile.promotes() != shape.promotes) return "the tile is for other types";
  if ((tile.swapped() ? shape.a_transposed : shape.w_transposed) && tile.width % 64 != 0) {
    return "a transposed operand needs a width that 64 divides";
  }
  const int width = width_of(choice);
  const int step = width_step(shape.type);
  if (width != tile.width && (step == 0 || width % step != 0 || shape.a_transposed || shape.w_transposed)) {
    return "these operands need the tile's whole width";
  }
  if (shape.gated && !tile.swapped() && width % (16 * choice.cluster_p) != 0) return "gated rows are loaded in 16s";
  if (choice.cluster_p == 3) return "p is 1, 2 or 4";
  if (choice.cluster_size() > kMaxCluster) return "a cluster holds at most 8 blocks";
  if (shape.clusters.at(choice.cluster_size()) == 0) return "the device has no room for such a cluster";
  if (tile.decodes() && tile.rows == kBlockRows && choice.cluster_q > 1) return "one packed block cannot be shared";
  const DerivedSizes layout(shape, choice);
  const int most = layout.most_stages(shape, 1);
  const int stages = choice.stages == kOpen ? most : choice.stages;
  if (stages > most || stages < layout.fewest_stages(choice)) return "the stages do not fit";
  return split_objection(choice, shape, layout);
}

Schedule schedule_of(const KernelConfig& choice, const ProblemKey& shape) {
  const DerivedSizes layout(shape, choice);
  const int64_t band = std::min<int64_t>(choice.band, layout.p_units);
  const int64_t parts = int64_t{choice.cluster_k} * choice.splits;
  const int64_t resident = std::max(choice.blocks / choice.cluster_size(), 1);
  return {.cluster_p = choice.cluster_p,
          .cluster_q = choice.cluster_q,
          .cluster_k = choice.cluster_k,
          .units = static_cast<int>(layout.units),
          .clusters = static_cast<int>(choice.cluster_k > 1 ? layout.units : std::min(layout.units, resident)),
          .full_bands = static_cast<int>(layout.p_units / band),
          .plane_units = FastDivmod::of(layout.p_units * layout.q_units),
          .band_units = FastDivmod::of(band * layout.q_units),
          .band = FastDivmod::of(band),
          .last_band = FastDivmod::of(std::max<int64_t>(layout.p_units % band, 1)),
          .batches = FastDivmod::of(shape.batch),
          .steps_each = static_cast<int>(layout.steps / parts),
          .longer_splits = static_cast<int>(layout.steps % parts)};
}

}  // namespace tilewright::hopper
