// How elementwise passes over many tensors are shared out: among a CPU's threads, or among the
// blocks of one CUDA kernel. A pass's `line(row)` gives a function to call for each column.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/common/ranges.h"

namespace shardopt::kernels {

struct Tile {
  Range rows;
  Range cols;
};

template <class Pass>
struct Job {
  Pass pass;
  int64_t rows;
  int64_t cols;

  // A tile has up to `size` entries: a part of a long row, or some short ones.
  [[nodiscard]] constexpr int64_t tiles(int64_t size) const {
    return Range{0, rows}.pieces(height(size)) * Range{0, cols}.pieces(size);
  }
  [[nodiscard]] constexpr Tile tile(int64_t index, int64_t size) const {
    const int64_t across = Range{0, cols}.pieces(size);
    return {Range{0, rows}.piece(index / across, height(size)),
            Range{0, cols}.piece(index % across, size)};
  }

 private:
  [[nodiscard]] constexpr int64_t height(int64_t size) const {
    return 0 < cols && cols < size ? size / cols : 1;
  }
};

// A pass whose lines return 1 for each entry that they skip, to be added to `*skipped`.
template <class Pass>
concept CountsSkips = requires(Pass pass) { pass.skipped; };

// Calls a line for one column, and returns the number of entries skipped.
template <class Pass, class Line>
SHARDOPT_ELEMENTWISE int visit_entry(const Line& line, int64_t col) {
  if constexpr (CountsSkips<Pass>) {
    return line(col);
  } else {
    line(col);
    return 0;
  }
}

constexpr int kWarpThreads = 32;
constexpr int kBlockThreads = 256;
constexpr int64_t kBlockEntries = 8192;

// The jobs of one launch. It is passed by value, so that a CUDA graph holds it and nothing is
// copied from the host; hence it must fit in a kernel's 4 KiB of parameters.
template <class Pass>
struct JobTable {
  static constexpr int kCapacity = 4000 / (sizeof(Job<Pass>) + sizeof(int));
  Job<Pass> jobs[kCapacity];
  int first_blocks[kCapacity];
  int count = 0;
  int blocks = 0;

  [[nodiscard]] SHARDOPT_ELEMENTWISE int job_of(int block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_blocks[middle] <= block ? low : high) = middle;
    }
    return low;
  }

  // One thread's share of a block's tile: the block sweeps a single row, or each warp takes a row.
  [[nodiscard]] SHARDOPT_ELEMENTWISE int run(int job, int block, int thread) const {
    const Tile tile = jobs[job].tile(block - first_blocks[job], kBlockEntries);
    const int team = tile.rows.size() < kBlockThreads / kWarpThreads ? kBlockThreads : kWarpThreads;
    int skipped = 0;
    for (int64_t row = tile.rows.begin + (thread / team); row < tile.rows.end;
         row += kBlockThreads / team) {
      const auto line = jobs[job].pass.line(row);
      for (int64_t col = tile.cols.begin + (thread % team); col < tile.cols.end; col += team) {
        skipped += visit_entry<Pass>(line, col);
      }
    }
    return skipped;
  }
};

// Calls `launch` with tables that hold all the jobs between them.
template <class Pass, class Launch>
void for_each_table(std::span<const Job<Pass>> jobs, const Launch& launch) {
  JobTable<Pass> table{};
  for (const Job<Pass>& job : jobs) {
    if (table.count == JobTable<Pass>::kCapacity) {
      launch(table);
      table.count = table.blocks = 0;
    }
    table.jobs[table.count] = job;
    table.first_blocks[table.count++] = table.blocks;
    table.blocks += static_cast<int>(job.tiles(kBlockEntries));
  }
  if (table.count > 0) launch(table);
}

}  // namespace shardopt::kernels
