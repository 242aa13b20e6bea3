// The Hopper kernel's planner and tile scheduler, which need no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <tuple>

#include "../../tuning/problems.hpp"
#include "cuda/gemm/scheduler/grouped.hpp"
#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "cuda/gemm/sm90/host/fitted_constants.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::cuda::sm90 {
namespace {

ProblemKey on_h100(const std::string& line) { return tuning::key_of_line(line, tuning::hopper_facts()); }

/// It makes every kind of problem: convolutions, packed and gated weights, transposed operands and batches.
ProblemKey random_key(std::mt19937& random) {
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  const auto one_in = [&](int64_t count) { return up_to(count) == 1; };
  const auto word = [](int64_t number) { return " " + std::to_string(number); };
  constexpr std::array kKinds = {"bf16",          "bf16",       "conv",         "int8",       "fp8", "fp8_weights",
                                 "nvfp4_weights", "fp8_blocks", "int4_weights", "fp8_scaled", "fp32"};
  const std::string kind = kKinds.at(up_to(kKinds.size()) - 1);
  ProblemKey key = kind == "conv" ? on_h100(kind + word(up_to(3)) + word(8 * up_to(20)) + word(2 + up_to(20)) +
                                            word(up_to(300)) + word(3) + word(up_to(2)))
                                  : on_h100(kind + word(up_to(one_in(2) ? 40 : 900)) + word(2 * up_to(750)) +
                                            word(32 * up_to(90)) + (one_in(3) ? " swiglu" : ""));
  if ((kind == "bf16" || kind == "fp32") && !key.gated) {
    key.batch = up_to(2);
    key.x_transposed = one_in(3);
    key.w_transposed = one_in(3);
  }
  key.may_round_input = key.packed && key.format == WeightFormat::fp8 && one_in(2);
  key.writes_moments = key.conv && one_in(4);
  key.batch_invariant = one_in(5);
  return key;
}

constexpr std::array kGrouped = {"bf16 3000 608 512 experts=9", "fp8_weights 700 1024 512 rounded experts=9",
                                 "fp8_blocks 5000 300 512 rounded experts=9"};

/// For each tile inside the output, by (batch, m, n), the runs of k-tiles that CTAs take, by their first.
using Coverage = std::map<std::tuple<int, int, int>, std::multimap<int, int>>;

Coverage coverage_of(const KernelConfig& config, const ProblemKey& key, const DerivedSizes& sizes) {
  const PersistentScheduler::Params params = scheduler_params(config, key, sizes);
  const ClusterShape cluster = config.cluster();
  Coverage coverage;
  for (int cta = 0; cta < params.clusters * cluster.size(); ++cta) {
    PersistentScheduler scheduler(params, cluster, cluster.coord_of(cta % cluster.size()), cta / cluster.size(),
                                  sizes.tile.m);
    for (; scheduler.has_work(); scheduler.advance()) {
      const WorkTile work = scheduler.work();
      if (work.m_begin >= work.m_end || work.n_begin >= work.n_end) continue;
      coverage[{work.batch, work.m_tile, work.n_tile}].emplace(work.k_tile_begin, work.k_tiles);
    }
  }
  return coverage;
}

bool takes_each_k_tile_once(const std::multimap<int, int>& runs, int64_t k_tiles) {
  int next = 0;
  for (const auto& [first, count] : runs) {
    if (first != next || count < 1) return false;
    next += count;
  }
  return next == k_tiles;
}

TEST(HopperPlanning, FastDivmodIsExact) {
  for (const int value : {1, 2, 3, 7, 132, 4095, 65537, (1 << 30) + 1, INT32_MAX}) {
    for (const int number : {0, 1, value - 1, value, 123456789, INT32_MAX - 1, INT32_MAX}) {
      int quotient = number;
      EXPECT_EQ(FastDivmod::of(value).divmod(quotient), number % value);
      EXPECT_EQ(quotient, number / value);
    }
  }
}

TEST(HopperPlanning, MulticastMasksHoldTheCtasThatShareATile) {
  for (const ClusterShape cluster : {ClusterShape{1, 1, 3}, {2, 1, 4}, {1, 2, 2}, {2, 2, 2}, {4, 2, 1}}) {
    for (int rank = 0; rank < cluster.size(); ++rank) {
      const ClusterCoord own = cluster.coord_of(rank);
      ASSERT_EQ(cluster.rank_of(own), rank);
      for (int other = 0; other < 16; ++other) {
        const ClusterCoord at = cluster.coord_of(other);
        const bool same_k = other < cluster.size() && at.k == own.k;
        EXPECT_EQ(((cluster.sharers_of_a(own) >> other) & 1) != 0, same_k && at.m == own.m);
        EXPECT_EQ(((cluster.sharers_of_b(own) >> other) & 1) != 0, same_k && at.n == own.n);
      }
    }
  }
}

TEST(HopperPlanning, EveryCandidateTakesEachKTileOfEachTileOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 60; ++round) {
    const ProblemKey key = random_key(random);
    for (KernelConfig config : candidates(key)) {
      config.raster_group = 1 + (round % 5);
      config = completed(config, key);
      const DerivedSizes sizes(key, config);
      const Coverage coverage = coverage_of(config, key, sizes);
      ASSERT_EQ(coverage.size(), key.batch * ceil_div(sizes.m, sizes.tile.m) * ceil_div(sizes.n, sizes.tile_n));
      for (const auto& [tile, runs] : coverage)
        ASSERT_TRUE(takes_each_k_tile_once(runs, sizes.k_tiles)) << name_of(config);
    }
  }
}

/// Counts how often a tile covers each row with each tile of weights, and checks that it has that row's expert.
template <bool TokensAlongN>
std::map<std::pair<int, int>, int> grouped_coverage(const PersistentScheduler::Params& params, int tile_m,
                                                    const ClusterShape& cluster, const std::vector<int>& offsets) {
  std::map<std::pair<int, int>, int> coverage;
  for (int cta = 0; cta < params.clusters * cluster.size(); ++cta) {
    const ClusterCoord coord = cluster.coord_of(cta % cluster.size());
    for (GroupedScheduler<TokensAlongN> scheduler(params, cluster, coord, cta / cluster.size(), tile_m);
         scheduler.has_work(); scheduler.advance()) {
      const WorkTile work = scheduler.work();
      const int first = TokensAlongN ? work.n_begin : work.m_begin;
      const int end = TokensAlongN ? lesser(first + params.tile_n, work.n_end) : lesser(first + tile_m, work.m_end);
      EXPECT_TRUE(offsets[work.batch] <= first && first < end && end <= offsets[work.batch + 1]);
      for (int row = first; row < end; ++row) ++coverage[{row, TokensAlongN ? work.m_tile : work.n_tile}];
    }
  }
  return coverage;
}

TEST(HopperPlanning, GroupedTilesTakeEachRowOfEachGroupOnce) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (const char* line : kGrouped) {
    const ProblemKey key = on_h100(line);
    for (KernelConfig config : candidates(key)) {
      std::vector<int> offsets(key.experts + 1);
      for (int& offset : offsets) offset = static_cast<int>(random() % 8 * key.grouped_rows / 7);
      std::ranges::sort(offsets);
      config.raster_group = 1 + static_cast<int>(random() % 5);
      config = completed(config, key);
      const DerivedSizes sizes(key, config);
      const int tokens = sizes.tokens_per_tile();
      std::vector<TokenTile> memory(1 + TokenTiles::most(key.grouped_rows, key.experts, tokens));
      auto* const tiles = new (memory.data()) TokenTiles{};
      for (int expert = 0; expert < key.experts; ++expert) {
        tiles->write(expert, tiles->count, offsets[expert], offsets[expert + 1], tokens, config.raster_group);
        tiles->count += ceil_div(offsets[expert + 1] - offsets[expert], tokens);
      }
      ASSERT_LT(tiles->count, memory.size());
      PersistentScheduler::Params params = scheduler_params(config, key, sizes);
      params.token_tiles = tiles;
      const auto coverage =
          (sizes.tile.swap_ab() ? grouped_coverage<true> : grouped_coverage<false>)(params, sizes.tile.m,
                                                                                    config.cluster(), offsets);
      EXPECT_EQ(coverage.size(), (offsets.back() - offsets.front()) * params.weight_tiles.value * config.cluster_size())
          << name_of(config);
      EXPECT_TRUE(std::ranges::all_of(coverage, [](const auto& entry) { return entry.second == 1; }))
          << name_of(config);
    }
  }
}

TEST(HopperPlanning, CompletedCandidatesFitAndKeepTheirNames) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  std::set<int> tiles;
  for (int round = 0; round < 200; ++round) {
    const ProblemKey key = round < std::ssize(kGrouped) ? on_h100(kGrouped.at(round)) : random_key(random);
    const std::vector<KernelConfig> configs = candidates(key);
    ASSERT_FALSE(configs.empty());
    for (const KernelConfig& open : configs) {
      const KernelConfig config = completed(open, key);
      ASSERT_EQ(why_invalid(config, key), "") << name_of(config);
      ASSERT_LE(DerivedSizes(key, config).shared_bytes(config.stages), key.shared_bytes);
      ASSERT_EQ(name_of(parse_config(name_of(config))), name_of(config));
      ASSERT_TRUE(!key.batch_invariant || config.cluster_k * config.splits == 1);
      tiles.insert(config.tile);
    }
  }
  EXPECT_EQ(tiles.size(), kTiles.size()) << "some kernel is never a candidate";
}

std::set<std::string> held_out_problems() {
  std::set<std::string> problems;
  std::ifstream file(TUNING_FOLDER "/held_out.txt");
  for (std::string line; std::getline(file, line);) problems.insert(line);
  return problems;
}

/// Variants of `stream` have its name in front.
double estimate_of(std::string_view name, const GemmProblem& problem, const DeviceFacts& device) {
  if (name.starts_with("stream:")) {
    const gpu::StreamKey key(problem, device);
    return gpu::estimate(gpu::find_config(name.substr(name.find(':') + 1), key), key);
  }
  const ProblemKey key = key_of(problem, device);
  return estimate(completed(parse_config(name), key), key);
}

/// This reads recorded timings, so it tests the planner and measures no speed.
TEST(HopperPlanning, ChoicesLoseLittleOnProblemsThatTheFitNeverSaw) {
  const std::set<std::string> held_out = held_out_problems();
  int problems = 0;
  for (const auto& entry : std::filesystem::directory_iterator(TUNING_FOLDER "/timings")) {
    std::ifstream file(entry.path());
    std::string line;
    std::getline(file, line);
    const DeviceFacts device = tuning::hopper_facts(std::stod(line));
    std::vector<double> regrets;
    while (std::getline(file, line)) {
      const std::string problem = line.substr(0, line.find('\t'));
      if (!held_out.contains(problem)) continue;
      std::istringstream fields(line.substr(problem.size()));
      const GemmProblem lowered = tuning::problem_of_line(problem, device);
      std::vector<std::pair<double, double>> timed;  // Each has an estimate and a time, and the fastest is first.
      double time = 0;
      for (std::string name; fields >> name >> time;) timed.emplace_back(estimate_of(name, lowered, device), time);
      regrets.push_back((std::ranges::min(timed).second / timed.front().second) - 1);
      EXPECT_LT(regrets.back(), 0.3) << problem;
    }
    EXPECT_LT(std::accumulate(regrets.begin(), regrets.end(), 0.0), 0.03 * static_cast<double>(regrets.size()))
        << entry.path();
    problems += static_cast<int>(regrets.size());
  }
  EXPECT_GT(problems, 200);
}

TEST(HopperPlanning, TheCorrectionIsBoundedAndPruningKeepsTheBest) {
  std::mt19937 random(11);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 100; ++trial) {
    ProblemKey key = random_key(random);
    key.tap_k <<= trial % 12;  // Most of these are far from any problem of the fit.
    const std::vector<KernelConfig> configs = candidates(key);
    double least = HUGE_VAL;
    for (const KernelConfig& open : configs) {
      const KernelConfig config = completed(open, key);
      const double time = estimate(config, key);
      const double factor = time / analyse(config, key, kFittedConstants).nanoseconds;
      ASSERT_GT(factor, 0.8) << name_of(config);
      ASSERT_LT(factor, 2.3) << name_of(config);
      least = std::min(least, time);
    }
    EXPECT_EQ(estimate(completed(cheapest_of(configs, key), key), key), least) << "in trial " << trial;
  }
}

TEST(HopperPlanning, TheQuickSearchLosesLittleToAWholeOne) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  constexpr int kTrials = 400;
  double total = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    ProblemKey key = random_key(random);
    for (int64_t* extent : {&key.m, &key.n, &key.tap_k}) *extent *= 1 + (trial % 5);
    const KernelConfig quick = best_config(key);
    ASSERT_EQ(why_invalid(quick, key), "");
    const KernelConfig whole = cheapest_of(candidates(key), key);
    const double slowdown = estimate(completed(quick, key), key) / estimate(completed(whole, key), key);
    EXPECT_LT(slowdown, 1.15) << name_of(quick) << " for " << name_of(whole) << " in trial " << trial;
    total += slowdown;
  }
  EXPECT_LT(total / kTrials, 1.005);
}

TEST(HopperPlanning, LongLinesOfAnUpsampledOutputNeedNoCopy) {
  const auto key_for = [](int64_t images, int64_t size) {
    std::istringstream words(std::to_string(images) + " 256 " + std::to_string(size) + " 256 3 1");
    GemmCall call = tuning::convolution(words);
    const TensorView out = TensorView::dense(tuning::any_address(), DType::bf16, {1, images * 2 * size, 2 * size, 256});
    call.operands[kOut] = Operand{sliced(sliced(out, 1, 0, images * size, 2), 2, 0, size, 2), 1, 3};
    const GemmProblem problem = lower(call, useful_stagings(call).front());
    EXPECT_TRUE(problem.batches_lines);
    EXPECT_EQ(problem.staged_bytes, 0);
    EXPECT_EQ(why_unsupported(problem, tuning::hopper_facts()), "");
    return key_of(problem, tuning::hopper_facts());
  };
  for (const int64_t size : {128, 256, 512}) EXPECT_TRUE(lines_beat_a_copy(key_for(1, size))) << size;
  EXPECT_FALSE(lines_beat_a_copy(key_for(64, 12)));
}

TEST(HopperPlanning, ConfigurationsThatCannotRunAreRefusedWithTheReason) {
  const auto why = [](const char* name, const ProblemKey& key) { return why_invalid(parse_config(name), key); };
  const ProblemKey halves = on_h100("bf16 512 512 512");
  ProblemKey unclustered = halves;
  unclustered.clusters = {0, halves.processors};
  ProblemKey invariant = halves;
  invariant.batch_invariant = true;
  EXPECT_EQ(why("128x136,cluster_m=4", halves), "");
  EXPECT_EQ(why("128x136,cluster_m=3", halves), "cluster_m is 1, 2 or 4");
  EXPECT_EQ(why("128x136", on_h100("int8 512 512 512")), "these operands need the tile's whole width");
  EXPECT_EQ(why("128x136", on_h100("bf16 512 512 512 swiglu")), "gated rows are loaded in 16s");
  EXPECT_EQ(why("128x136,cluster_m=2", unclustered), "the device has no room for such a cluster");
  EXPECT_EQ(why("128x128-packed", halves), "the tile is for other types");
  EXPECT_EQ(why("128x256,stages=5", halves), "the stages do not fit");
  EXPECT_EQ(why("128x128,splits=9", halves), "there are more splits than k-tiles");
  EXPECT_EQ(why("128x128,cluster_k=2", invariant), "a batch-invariant call does not split k");
  EXPECT_EQ(best_config(unclustered).cluster_size(), 1);
}

TEST(HopperPlanning, ShortNamesOfSettingsAreRead) {
  EXPECT_EQ(name_of(parse_config("128x256,p=2,q=2,k=2,band=4,blocks=64,lead=3,streams=1")),
            "128x256,cluster_m=2,cluster_n=2,cluster_k=2,raster_group=4,ctas=64,pdl_distance=3,streamed=1");
}

TEST(HopperPlanning, BadNamesAreRefused) {
  for (const char* name :
       {"", "100x100", "128x256,", "128x256,p", "128x132", "128x256,p=5", "128x256,p=2x", "128x256,z=1"}) {
    EXPECT_THROW(parse_config(name), std::invalid_argument) << name;
  }
}

}  // namespace
}  // namespace tilewright::cuda::sm90
