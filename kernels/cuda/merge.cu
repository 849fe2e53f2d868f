#include "kernels/cuda/kernels.h"

namespace shardopt::kernels::cuda {
namespace {

constexpr int kSide = 64;
// Enough to keep a multiprocessor busy though half of a triangle's tiles are empty. The kernel
// loops over what is left.
constexpr int64_t kBlocksPerMultiprocessor = 64;

// The first of some neighbouring entries of a row. Those from `begin` to `end` take part.
struct Place {
  int64_t member;
  int row, col;
  int begin, end;
};

template <int kLanes, class T>
__device__ __forceinline__ bool is_one_pack(const StridedMatrices<T>& x, const Place& at) {
  return at.begin <= 0 && at.end >= kLanes && x.col_stride == 1 &&
         is_aligned(x.at(at.member, at.row, at.col));
}

template <int kLanes, class T>
__device__ __forceinline__ Pack<T, kLanes> read(const StridedMatrices<const T>& x,
                                                const Place& at) {
  const T* first = x.at(at.member, at.row, at.col);
  if (is_one_pack<kLanes>(x, at)) return load_pack<kLanes>(first);
  Pack<T, kLanes> pack{};
  SHARDOPT_UNROLLED
  for (int lane = 0; lane < kLanes; ++lane, first += x.col_stride) {
    if (lane < at.end) pack.lanes[lane] = *first;
  }
  return pack;
}

template <int kLanes, class T, class Value>
__device__ __forceinline__ void write(const StridedMatrices<T>& x, const Place& at,
                                      const Value& value) {
  T* first = x.at(at.member, at.row, at.col);
  if (is_one_pack<kLanes>(x, at)) {
    Pack<T, kLanes> pack;
    SHARDOPT_UNROLLED
    for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = T(value(lane));
    store_pack(first, pack);
    return;
  }
  SHARDOPT_ROLLED
  for (int lane = at.begin > 0 ? at.begin : 0; lane < kLanes && lane < at.end; ++lane) {
    first[lane * x.col_stride] = T(value(lane));
  }
}

// A block blends a tile into shared memory, and writes it and its mirror image from there, so that
// both are written along rows.
template <class P, class Out>
__global__ void __launch_bounds__(kBlockThreads, kResidentThreads / kBlockThreads)
    merge_kernel(const __grid_constant__ Merge<P, Out> pass, unsigned row_tiles,
                 unsigned col_tiles) {
  using T = Wide<P>;
  constexpr int kLanes = kPackLanes<P, Out>;
  constexpr int kRowThreads = kSide / kLanes;
  __shared__ T merged[kSide][kSide + 1];  // the extra column spreads a column over the banks
  const int first_i = static_cast<int>(threadIdx.x) / kRowThreads;
  const int j = static_cast<int>(threadIdx.x) % kRowThreads * kLanes;
  const T alpha = pass.weight == nullptr ? pass.alpha : *pass.weight;
  const T beta = pass.weight == nullptr ? pass.beta : 1 - *pass.weight;
  const auto tiles = static_cast<unsigned>(pass.batch) * row_tiles * col_tiles;

  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const unsigned member = tile / (row_tiles * col_tiles);
    const auto top = static_cast<int>(tile / col_tiles % row_tiles * kSide);
    const auto left = static_cast<int>(tile % col_tiles * kSide);
    if (!holds(pass.structure, top, left)) continue;
    if (pass.gate != nullptr && pass.gate[member] == 0) continue;
    const T unit = pass.units == nullptr ? T{1} : pass.units[member];  // its square may vanish
    const auto place = [&](int row, int col) {
      const int begin = pass.structure == Structure::kUpper ? row - col : 0;
      return Place{member, row, col, begin,
                   row < pass.rows ? static_cast<int>(pass.cols) - col : 0};
    };

    SHARDOPT_ROLLED
    for (int i = first_i; i < kSide; i += kBlockThreads / kRowThreads) {
      const Place at = place(top + i, left + j);
      const auto product = read<kLanes>(pass.product, at);
      const auto addend = beta == 0 ? Pack<P, kLanes>{} : read<kLanes>(pass.addend, at);
      SHARDOPT_UNROLLED
      for (int lane = 0; lane < kLanes; ++lane) {
        const T shift = at.row == at.col + lane ? pass.shift : T{0};
        merged[i][j + lane] = (alpha * unit * (unit * T(product.lanes[lane]))) +
                              ((beta * T(addend.lanes[lane])) + shift);
      }
    }
    __syncthreads();

    const bool mirrors = pass.structure == Structure::kSymmetric;
    SHARDOPT_ROLLED
    for (int i = first_i; i < kSide; i += kBlockThreads / kRowThreads) {
      if (top == left || !pass.is_in_place()) {
        write<kLanes>(pass.out, place(top + i, left + j), [&](int lane) {
          return mirrors && top + i > left + j + lane ? merged[j + lane][i] : merged[i][j + lane];
        });
      }
      if (!mirrors || top == left) continue;
      write<kLanes>(pass.out, place(left + i, top + j),
                    [&](int lane) { return merged[j + lane][i]; });
    }
    __syncthreads();
  }
}

template <class P, class Out>
cudaError_t launch(const Merge<P, Out>& pass, int multiprocessors, cudaStream_t stream) {
  const auto row_tiles = static_cast<unsigned>(Range{0, pass.rows}.pieces(kSide));
  const auto col_tiles = static_cast<unsigned>(Range{0, pass.cols}.pieces(kSide));
  const int64_t tiles = pass.batch * row_tiles * col_tiles;
  if (std::max({tiles, pass.rows, pass.cols}) > INT32_MAX - kSide) return cudaErrorInvalidValue;
  const auto blocks =
      static_cast<unsigned>(std::min(tiles, kBlocksPerMultiprocessor * multiprocessors));
  merge_kernel<P, Out><<<blocks, kBlockThreads, 0, stream>>>(pass, row_tiles, col_tiles);
  return cudaGetLastError();
}

}  // namespace

cudaError_t merge(const AnyMerge& pass, int multiprocessors, cudaStream_t stream) {
  return std::visit([&](const auto& typed) { return launch(typed, multiprocessors, stream); },
                    pass);
}

}  // namespace shardopt::kernels::cuda
