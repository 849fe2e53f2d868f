#include <new>

#include "kernels/cuda/kernels.h"

namespace shardopt::kernels::cuda {
namespace {

template <class Pass>
constexpr int kResidentBlocks = kResidentThreads / kBlockThreads;

// On Blackwell these spill with 64, and some even with 80.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
template <class W, class G>
constexpr int kResidentBlocks<NarrowAdamWPass<W, G>> = 2;
template <class G>
constexpr int kResidentBlocks<AdamWPass<Fp16, G>> = 2;
#endif

// One thread prepares each row. That takes fp64, which most GPUs are slow at, and more
// registers than the loop can spare.
template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<Pass>)
    jobs_kernel(const __grid_constant__ JobTable<Pass> table) {
  const auto block = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int job = table.job_of(block);
  const Pass& pass = table.jobs[job].pass;
  if (is_refused(pass)) return;
  const Tile tile = table.tile_of(job, block);

  using Work = decltype(row_work(pass, 0, tile.cols));
  struct alignas(Work) Room {
    char bytes[sizeof(Work)];
  };
  __shared__ Room rows[kBlockWarps];
  if (thread < tile.rows.size()) {
    new (&rows[thread]) Work(row_work(pass, tile.rows.begin + thread, tile.cols));
  }
  __syncthreads();

  const int team = team_size(tile);
  if (thread / team >= tile.rows.size()) return;
  const auto& work = reinterpret_cast<const Work&>(rows[thread / team]);
  [[maybe_unused]] const int outcome = work.run({team, thread % team});
  if constexpr (CountsSkips<Pass>) {
    using Counter = unsigned long long;
    const int skipped = skips_in(outcome);
    if (skipped > 0) atomicAdd(reinterpret_cast<Counter*>(pass.skipped), skipped);
  }
  if constexpr (HasOutcome<Pass>) {
    if ((outcome & raised(kRestarted)) != 0) pass.descent.alarms[kRestarted] = true;
    if ((outcome & raised(kSaturated)) != 0) pass.descent.alarms[kSaturated] = true;
  }
}

}  // namespace

cudaError_t run_jobs(std::span<const AnyJob> jobs, cudaStream_t stream) {
  for_each_table(jobs, [&]<class Pass>(const JobTable<Pass>& table) {
    jobs_kernel<Pass><<<table.blocks, kBlockThreads, 0, stream>>>(table);
  });
  return cudaGetLastError();
}

}  // namespace shardopt::kernels::cuda
