// Plain loops, which the compiler vectorises once for each instruction set; the loader picks one.
#include "kernels/cpu/passes.h"

#include <c10/util/SmallVector.h>

#include "kernels/cpu/threads.h"

#if defined(__x86_64__) && !defined(__clang__)
#define SHARDOPT_CLONED [[gnu::target_clones("default", "avx2", "avx512f"), gnu::flatten]]
#else
#define SHARDOPT_CLONED
#endif

namespace shardopt::kernels::cpu {
namespace {

constexpr int64_t kTileEntries = int64_t{1} << 16;

template <class Pass>
SHARDOPT_CLONED int sweep(const Pass& pass, const Tile tile) {
  int skipped = 0;
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    const auto line = pass.line(row);
#pragma omp simd reduction(+ : skipped)
    for (int64_t col = tile.cols.begin; col < tile.cols.end; ++col) {
      skipped += visit_entry<Pass>(line, col);
    }
  }
  return skipped;
}

template <class Pass>
void run_tile(const Job<Pass>& job, int64_t index) {
  [[maybe_unused]] const int skipped = sweep(job.pass, job.tile(index, kTileEntries));
  if constexpr (CountsSkips<Pass>) {
    if (skipped > 0) std::atomic_ref(*job.pass.skipped) += skipped;
  }
}

}  // namespace

void run_jobs(std::span<const AnyJob> jobs) {
  c10::SmallVector<int64_t, 16> first_tiles{0};
  int64_t entries = 0;
  for (const AnyJob& any : jobs) {
    std::visit(
        [&](const auto& job) {
          first_tiles.push_back(first_tiles.back() + job.tiles(kTileEntries));
          entries += job.rows * job.cols;
        },
        any);
  }
  run_tasks(first_tiles.back(), threads_for(4 * entries), [&](int64_t tile) {
    const auto* first = std::ranges::upper_bound(first_tiles, tile) - 1;
    std::visit([&](const auto& job) { run_tile(job, tile - *first); },
               jobs[first - first_tiles.begin()]);
  });
}

}  // namespace shardopt::kernels::cpu
