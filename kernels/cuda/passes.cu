#include "kernels/cuda/passes.h"

#include "kernels/common/ranges.h"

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

template <class Pass>
__global__ void __launch_bounds__(kThreads) elementwise_kernel(const Pass pass, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; i < count; i += stride) pass(i);
}

template <class T>
struct DifferenceAndSumPass {
  T* a;
  T* b;
  const T* scales;
  int64_t size;

  __device__ void operator()(int64_t i) const {
    kernels::difference_and_sum(a[i], b[i], scales[i / size]);
  }
};

unsigned grid_for(int64_t blocks) {
  return static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, kMaxBlocks));
}

template <class Pass>
cudaError_t launch(const Pass& pass, int64_t count, cudaStream_t stream) {
  const unsigned grid = grid_for(Range{0, count}.pieces(kThreads));
  elementwise_kernel<<<grid, kThreads, 0, stream>>>(pass, count);
  return cudaGetLastError();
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
  return launch(DifferenceAndSumPass<T>{a, b, scales, size}, count, stream);
}

cudaError_t run_pass(const UpdatePass& pass, int64_t count, cudaStream_t stream) {
  return std::visit([&](const auto& chosen) { return launch(chosen, count, stream); }, pass);
}

template cudaError_t blend_strip(const StripBlend<float>&, cudaStream_t);
template cudaError_t blend_strip(const StripBlend<double>&, cudaStream_t);
template cudaError_t difference_and_sum(float*, float*, const float*, int64_t, int64_t,
                                        cudaStream_t);
template cudaError_t difference_and_sum(double*, double*, const double*, int64_t, int64_t,
                                        cudaStream_t);

}  // namespace shardopt::kernels::cuda
