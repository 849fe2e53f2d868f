#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/kernels.h"

namespace shardopt::kernels::cuda {
namespace {

// It is passed by value, as a JobTable is.
template <class T>
struct NormTable {
  static constexpr int kCapacity = 256;
  const T* starts[kCapacity];
  double* partials;
  int64_t size;
  unsigned members_each, chunks;
};

// A block for each chunk of each member. The order of its sum is fixed.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    squared_norms_kernel(const __grid_constant__ NormTable<T> table) {
  constexpr int kLanes = kPackLanes<T>;
  using Reduce = cub::BlockReduce<double, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const unsigned member = blockIdx.x / table.chunks;
  const Range chunk = Range{0, table.size}.piece(blockIdx.x % table.chunks, kNormChunk);
  const T* x = table.starts[member / table.members_each] +
               (member % table.members_each * table.size) + chunk.begin;
  const auto size = static_cast<int>(chunk.size());
  const int packed = is_aligned(x) ? size / kLanes * kLanes : 0;
  const auto thread = static_cast<int>(threadIdx.x);

  double sum = 0;
  const auto add = [&](Wide<T> entry) { sum += static_cast<double>(entry) * entry; };
#pragma unroll 4
  for (int i = thread * kLanes; i < packed; i += kBlockThreads * kLanes) {
    const Pack<T, kLanes> pack = load_pack<kLanes>(x + i);
    SHARDOPT_UNROLLED
    for (const T& entry : pack.lanes) add(entry);
  }
  for (int i = packed + thread; i < size; i += kBlockThreads) add(x[i]);
  sum = Reduce(storage).Sum(sum);
  if (thread == 0) table.partials[blockIdx.x] = sum;
}

}  // namespace

template <class T>
cudaError_t squared_norms(double* partials, std::span<const T* const> starts, int64_t members_each,
                          int64_t size, cudaStream_t stream) {
  const int64_t chunks = Range{0, size}.pieces(kNormChunk);
  const Range all{0, chunks > 0 ? std::ssize(starts) : 0};
  for (int64_t index = 0; index < all.pieces(NormTable<T>::kCapacity); ++index) {
    const Range some = all.piece(index, NormTable<T>::kCapacity);
    NormTable<T> table{{},
                       partials + (some.begin * members_each * chunks),
                       size,
                       static_cast<unsigned>(members_each),
                       static_cast<unsigned>(chunks)};
    std::copy_n(starts.begin() + some.begin, some.size(), table.starts);
    const auto blocks = static_cast<unsigned>(some.size() * members_each * chunks);
    squared_norms_kernel<T><<<blocks, kBlockThreads, 0, stream>>>(table);
  }
  return cudaGetLastError();
}

template cudaError_t squared_norms(double*, std::span<const double* const>, int64_t, int64_t,
                                   cudaStream_t);
template cudaError_t squared_norms(double*, std::span<const float* const>, int64_t, int64_t,
                                   cudaStream_t);
template cudaError_t squared_norms(double*, std::span<const Bf16* const>, int64_t, int64_t,
                                   cudaStream_t);
template cudaError_t squared_norms(double*, std::span<const Fp16* const>, int64_t, int64_t,
                                   cudaStream_t);

}  // namespace shardopt::kernels::cuda
