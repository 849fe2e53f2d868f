#include "kernels/cuda/kernels.h"

namespace shardopt::kernels::cuda {
namespace {

constexpr int kRowsAtOnce = kBlockThreads / kTriangleSide;
constexpr int kSolveColumns = 128;
// Each solved entry is read from shared memory once for this many rows.
constexpr int kSolveRows = 8;

// Gaussian elimination, with a block for each matrix. Each step reads the pivot's row and writes
// those below, so one barrier is enough.
__global__ void __launch_bounds__(kBlockThreads, kResidentThreads / kBlockThreads)
    cholesky_kernel(const __grid_constant__ CholeskyBlocks blocks) {
  __shared__ float work[kTriangleSide][kTriangleSide];
  const int col = static_cast<int>(threadIdx.x) % kTriangleSide;
  const int first = static_cast<int>(threadIdx.x) / kTriangleSide;
  const int last = col < blocks.side ? col : -1;
  for (int row = first; row <= last; row += kRowsAtOnce) {
    work[row][col] = *blocks.matrices.at(blockIdx.x, row, col);
  }
  __syncthreads();

  for (int pivot = 0; pivot + 1 < blocks.side; ++pivot) {
    if (pivot < last) {
      const float above = work[pivot][col] / work[pivot][pivot];
      for (int row = pivot + 1 + first; row <= last; row += kRowsAtOnce) {
        work[row][col] -= work[pivot][row] * above;
      }
    }
    __syncthreads();
  }

  for (int row = first; row <= last; row += kRowsAtOnce) {
    *blocks.matrices.at(blockIdx.x, row, col) = work[row][col] / std::sqrt(work[row][row]);
  }
}

// Forward substitution, with a thread for each column. A product with the triangle's inverse would
// not do: its errors make the Cholesky factorisation of a nearly singular matrix fail.
__global__ void __launch_bounds__(kSolveColumns, kResidentThreads / kSolveColumns)
    solve_kernel(const __grid_constant__ SolveBlocks blocks, unsigned tiles) {
  __shared__ float upper[kTriangleSide][kTriangleSide];
  __shared__ float tile[kTriangleSide][kSolveColumns];
  // Each row is turned a little further, which spreads a column over the banks.
  const auto entry = [&](int row, int col) -> float& {
    return tile[row][(col + row) % kSolveColumns];
  };
  const int thread = static_cast<int>(threadIdx.x);
  const unsigned member = blockIdx.x / tiles;
  const Range cols = Range{0, blocks.cols}.piece(blockIdx.x % tiles, kSolveColumns);
  // Neighbouring threads take neighbouring addresses.
  const auto for_each_entry = [&](const auto& visit) {
    const bool by_rows = blocks.x.col_stride == 1;
#pragma unroll 8
    for (int i = thread; i < kTriangleSide * kSolveColumns; i += kSolveColumns) {
      const int row = by_rows ? i / kSolveColumns : i % kTriangleSide;
      const int col = by_rows ? i % kSolveColumns : i / kTriangleSide;
      const bool exists = row < blocks.side && col < cols.size();
      visit(entry(row, col), exists ? blocks.x.at(member, row, cols.begin + col) : nullptr);
    }
  };

#pragma unroll 4
  for (int i = thread; i < kTriangleSide * kTriangleSide; i += kSolveColumns) {
    const int row = i % kTriangleSide;
    const int col = i / kTriangleSide;
    upper[col][row] = col <= row && row < blocks.side ? *blocks.lower.at(member, row, col)
                                                      : static_cast<float>(row == col);
  }
  for_each_entry([](float& copy, const float* stored) { copy = stored == nullptr ? 0 : *stored; });
  __syncthreads();

  SHARDOPT_ROLLED
  for (int top = 0; top < (thread < cols.size() ? blocks.side : 0); top += kSolveRows) {
    float rest[kSolveRows];
    SHARDOPT_UNROLLED
    for (int i = 0; i < kSolveRows; ++i) rest[i] = entry(top + i, thread);
#pragma unroll 2
    for (int k = 0; k < top; ++k) {
      const float solved = entry(k, thread);
      SHARDOPT_UNROLLED
      for (int i = 0; i < kSolveRows; ++i) rest[i] -= upper[k][top + i] * solved;
    }
    SHARDOPT_UNROLLED
    for (int k = 0; k < kSolveRows; ++k) {
      const float solved = entry(top + k, thread) = rest[k] / upper[top + k][top + k];
      SHARDOPT_UNROLLED
      for (int i = k + 1; i < kSolveRows; ++i) rest[i] -= upper[top + k][top + i] * solved;
    }
  }
  __syncthreads();

  for_each_entry([](const float& copy, float* stored) {
    if (stored != nullptr) *stored = copy;
  });
}

}  // namespace

cudaError_t cholesky(const CholeskyBlocks& blocks, cudaStream_t stream) {
  if (blocks.side > kTriangleSide) return cudaErrorInvalidValue;
  cholesky_kernel<<<blocks.count, kBlockThreads, 0, stream>>>(blocks);
  return cudaGetLastError();
}

cudaError_t solve(const SolveBlocks& blocks, cudaStream_t stream) {
  const int64_t tiles = Range{0, blocks.cols}.pieces(kSolveColumns);
  if (blocks.side > kTriangleSide || blocks.count * tiles > INT32_MAX) return cudaErrorInvalidValue;
  const auto grid = static_cast<unsigned>(blocks.count * tiles);
  solve_kernel<<<grid, kSolveColumns, 0, stream>>>(blocks, static_cast<unsigned>(tiles));
  return cudaGetLastError();
}

}  // namespace shardopt::kernels::cuda
