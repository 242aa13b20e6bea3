// A block's tables in shared memory, which the tiles follow.
#pragma once

#include "cuda/gemm/indexed/params.hpp"
#include "cuda/gemm/indexed/tile.hpp"
#include "cuda/ptx/shared.cuh"

namespace tilewright::cuda::indexed {

/// Rows and columns have the same entries, and those of an output are added.
struct alignas(8) OutputEntry {
  int32_t offset;
  float bias;
};

template <class Item>
struct Table {
  uint32_t address;

  [[nodiscard]] TW_DEVICE Table from(uint32_t index) const { return {address + (index * uint32_t{sizeof(Item)})}; }
  TW_DEVICE Item& operator[](uint32_t index) const { return ptx::shared_at<Item>(from(index).address); }

  struct alignas(2 * sizeof(Item)) Pair {
    Item items[2];
  };

  [[nodiscard]] TW_DEVICE Pair pair(uint32_t first) const { return ptx::shared_at<Pair>(from(first).address); }
};

/// The tables of the output and of the residual have the rows and then the columns.
template <Tile T>
struct Tables {
  explicit TW_DEVICE Tables(uint32_t address)
      : x_rows{address},
        w_rows{x_rows.from(T.m)},
        x_ks{w_rows.from(T.n)},
        w_ks{x_ks.from(T.k)},
        outputs{w_ks.from(T.k).address},
        residuals{outputs.from(T.m + T.n).address},
        end(address + T.tables_bytes()) {}

  Table<Entry> x_rows, w_rows, x_ks, w_ks;
  Table<OutputEntry> outputs;
  Table<int32_t> residuals;
  uint32_t end;
};

}  // namespace tilewright::cuda::indexed
