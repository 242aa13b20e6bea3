// The steps of a mixture of experts that are not matrix products, as kernels receive them.
//
// A pair is one slot of one token, and its index is token * slots + slot.
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright {

/// Rows and experts are counted in 32 bits, with room for tiles that overhang.
TW_CONSTANT int64_t kMaxGroupedRows = int64_t{1} << 30;
TW_CONSTANT int64_t kMaxExperts = int64_t{1} << 16;

/// Which expert each pair names. The ids and the map may hold any values.
struct Routing {
  MatrixRef ids;        ///< This is (tokens, slots), of i32 or i64.
  IndexRef expert_map;  ///< If it is present, it gives the local expert of each of `global_experts` ids.
  int64_t global_experts = 0;
  int32_t tokens = 0, slots = 0, experts = 0;

  [[nodiscard]] TW_FN int32_t pairs() const { return tokens * slots; }

  /// A local expert, or -1 if the pair adds nothing.
  [[nodiscard]] TW_FN int32_t expert(int32_t token, int32_t slot) const {
    int64_t id = index_or({ids.data, 1, ids.dtype}, offset_of(ids, 0, token, slot), -1);
    if (expert_map.data != nullptr) id = id >= 0 && id < global_experts ? index_or(expert_map, id, -1) : -1;
    return id >= 0 && id < experts ? static_cast<int32_t>(id) : -1;
  }

  [[nodiscard]] TW_FN int32_t expert(int32_t pair) const { return expert(pair / slots, pair % slots); }
};

/// If the routing has slots, row p of a product is pair p and meets the expert that it names. A pair that names none is
/// not written.
struct PairRows {
  Routing routing;
  MatrixRef
      weights;  ///< With these, an output row is a token: the sum over its slots of weight * pair, plus the residual.
  int32_t per_input = 1;     ///< This many neighbouring rows of the product read one row of A.
  bool known_early = false;  ///< The previous kernel has itself waited for the routing before it let this one start.

  [[nodiscard]] TW_FN bool sums_slots() const { return weights.data != nullptr; }
};

/// Gives each pair that names an expert a row, such that each expert's rows lie together, in any order.
struct SortByExpertProblem {
  Routing routing;
  TW_GLOBAL int32_t* offsets = nullptr;    ///< There are experts + 1, of which the first is 0.
  TW_GLOBAL int32_t* sources = nullptr;    ///< This is each row's token. Entries from the last offset on are not set.
  TW_GLOBAL int32_t* positions = nullptr;  ///< This is each pair's row, or -1.
};

/// out[t] = the sum over slots s of weights[t, s] * rows[positions[t, s]], in fp32 and in order, plus residual[t].
/// A slot whose position is -1 is left out.
struct CombineSlotsProblem {
  MatrixRef rows;      ///< They are dense, and are padded to start on 16-byte boundaries.
  MatrixRef weights;   ///< This is (tokens, slots), of any float type.
  MatrixRef residual;  ///< It is absent when its data is null, and may be `out` itself.
  MatrixRef out;
  const TW_GLOBAL int32_t* positions = nullptr;
  int64_t tokens = 0, cols = 0;
  int32_t slots = 0;
};

}  // namespace tilewright
