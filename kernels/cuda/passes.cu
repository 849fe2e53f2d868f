#include "kernels/cuda/passes.h"

#include <cub/block/block_reduce.cuh>

namespace shardopt::kernels::cuda {
namespace {

constexpr int kTile = 32;
constexpr int kTileRowsAtOnce = 8;
constexpr int kThreads = kTile * kTileRowsAtOnce;
// Enough to fill any device; the kernels loop over what is left.
constexpr int64_t kMaxBlocks = int64_t{1} << 16;

// A block blends a tile, then writes its mirror image from shared memory, so that both the tile
// and the image are written along rows.
template <class T>
__global__ void __launch_bounds__(kThreads)
    blend_strip_kernel(const StripBlend<T> pass, int64_t row_tiles, int64_t col_tiles) {
  __shared__ T merged[kTile][kTile + 1];  // the extra column avoids bank conflicts
  const int lane = static_cast<int>(threadIdx.x);
  const int first = static_cast<int>(threadIdx.y);
  for (int64_t tile = blockIdx.x; tile < pass.batch * row_tiles * col_tiles; tile += gridDim.x) {
    const int64_t member = tile / (row_tiles * col_tiles);
    const int64_t row = tile / col_tiles % row_tiles * kTile;
    const int64_t col = tile % col_tiles * kTile;
    for (int i = first; i < kTile; i += kTileRowsAtOnce) {
      merged[i][lane] = pass.merge(member, row + i, col + lane);
    }
    __syncthreads();
    for (int j = first; j < kTile; j += kTileRowsAtOnce) {
      pass.mirror(member, row + lane, col + j, merged[lane][j]);
    }
    __syncthreads();
  }
}

// Left to choose, the compiler would spill a few registers to fit more than two blocks.
template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    jobs_kernel(const __grid_constant__ JobTable<Pass> table) {
  const int block = static_cast<int>(blockIdx.x);
  const int job = table.job_of(block);
  [[maybe_unused]] const int skipped = table.run(job, block, static_cast<int>(threadIdx.x));
  if constexpr (CountsSkips<Pass>) {
    using Counter = unsigned long long;
    if (skipped > 0) atomicAdd(reinterpret_cast<Counter*>(table.jobs[job].pass.skipped), skipped);
  }
}

// A block for each chunk of each member. The order of its sum is fixed.
template <class T>
__global__ void __launch_bounds__(kThreads)
    squared_norms_kernel(double* partials, const T* __restrict__ x, int64_t size, int64_t chunks) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const Range chunk = Range{0, size}.piece(blockIdx.x % chunks, kNormChunk);
  x += blockIdx.x / chunks * size;
  double sum = 0;
#pragma unroll 8
  for (int64_t i = chunk.begin + threadIdx.x; i < chunk.end; i += kThreads) {
    sum += static_cast<double>(x[i]) * x[i];
  }
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    difference_and_sum_kernel(T* a, T* b, const T* scales, int64_t count, int64_t size) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; i < count; i += stride) {
    kernels::difference_and_sum(a[i], b[i], scales[i / size]);
  }
}

unsigned grid_for(int64_t blocks) {
  return static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, kMaxBlocks));
}

}  // namespace

template <class T>
cudaError_t blend_strip(const StripBlend<T>& pass, cudaStream_t stream) {
  const int64_t row_tiles = Range{0, pass.rows}.pieces(kTile);
  const int64_t col_tiles = Range{0, pass.cols}.pieces(kTile);
  const unsigned grid = grid_for(pass.batch * row_tiles * col_tiles);
  blend_strip_kernel<<<grid, dim3(kTile, kTileRowsAtOnce), 0, stream>>>(pass, row_tiles, col_tiles);
  return cudaGetLastError();
}

template <class T>
cudaError_t difference_and_sum(T* a, T* b, const T* scales, int64_t count, int64_t size,
                               cudaStream_t stream) {
  const unsigned grid = grid_for(Range{0, count}.pieces(kThreads));
  difference_and_sum_kernel<<<grid, kThreads, 0, stream>>>(a, b, scales, count, size);
  return cudaGetLastError();
}

template <class T>
cudaError_t squared_norms(double* partials, const T* x, int64_t members, int64_t size,
                          cudaStream_t stream) {
  const int64_t chunks = Range{0, size}.pieces(kNormChunk);
  const auto grid = static_cast<unsigned>(members * chunks);
  if (grid > 0) squared_norms_kernel<<<grid, kThreads, 0, stream>>>(partials, x, size, chunks);
  return cudaGetLastError();
}

cudaError_t run_jobs(std::span<const AnyJob> jobs, cudaStream_t stream) {
  for_each_table(jobs, [&]<class Pass>(const JobTable<Pass>& table) {
    jobs_kernel<Pass><<<table.blocks, kBlockThreads, 0, stream>>>(table);
  });
  return cudaGetLastError();
}

template cudaError_t squared_norms(double*, const float*, int64_t, int64_t, cudaStream_t);
template cudaError_t squared_norms(double*, const double*, int64_t, int64_t, cudaStream_t);
template cudaError_t blend_strip(const StripBlend<float>&, cudaStream_t);
template cudaError_t blend_strip(const StripBlend<double>&, cudaStream_t);
template cudaError_t difference_and_sum(float*, float*, const float*, int64_t, int64_t,
                                        cudaStream_t);
template cudaError_t difference_and_sum(double*, double*, const double*, int64_t, int64_t,
                                        cudaStream_t);

}  // namespace shardopt::kernels::cuda
