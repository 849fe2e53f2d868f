// Built once for each instruction set. CMake gives the table's name (SHARDOPT_SIMD_NAME) and the
// vector width (SHARDOPT_SIMD_BYTES).
#include "kernels/cpu/simd.h"

#include "kernels/common/elementwise.h"
#include "kernels/cpu/simd_eigh.h"
#include "kernels/cpu/simd_product.h"
#include "kernels/cpu/simd_qr.h"

namespace shardopt::kernels::cpu {
namespace {

template <unsigned kDropped>
struct Rounded : Exact<float> {
  static constexpr bool kRounds = true;

  static Register<float> words(Register<float> terms) { return rounded<kDropped>(terms); }
};

template <class T, int kVectors>
void solve_vectors(int64_t solved, const TileRows<T>& lower, T* panel, int64_t stride) {
  auto sums = tile_product<Exact<T>, kRows, kVectors>(solved, lower, panel, stride);
  const T* diagonal = lower.data + (solved * lower.word_stride);
  panel += solved * stride;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row, panel += stride, diagonal += lower.word_stride) {
    if (row == lower.count) return;
#pragma GCC unroll 3
    for (int i = 0; i < kVectors; ++i) {
      const Register<T> x =
          (widen(panel + (i * kLanes<T>)) - sums.at[row][i]) / diagonal[row * lower.line_stride];
      store(panel + (i * kLanes<T>), x);
#pragma GCC unroll 8
      for (int below = row + 1; below < kRows; ++below) {
        sums.at[below][i] += diagonal[least(below, lower.count - 1) * lower.line_stride] * x;
      }
    }
  }
}

template <class T>
void solve_tile(int64_t solved, const TileRows<T>& lower, T* panel, int64_t stride, int64_t cols) {
  with_vectors<T>(cols,
                  [&]<int kVectors> { solve_vectors<T, kVectors>(solved, lower, panel, stride); });
}

template <class T>
void mirror(T* square, int64_t stride, int64_t first_col, int64_t end_col) {
  constexpr int64_t kSide = kLanes<T>;
  for (int64_t col = first_col; col < end_col; col += kSide) {
    const int64_t width = least(kSide, end_col - col);
    T* rows = square + (col * stride);
    transpose_rows(square + col, stride, col, width, rows, stride);
    alignas(64) T corner[kSide * kSide];
    transpose_rows(rows + col, stride, width, width, corner, kSide);
    for (int64_t row = 1; row < width; ++row) {
      store_first(rows + (row * stride) + col, widen(corner + (row * kSide)), row);
    }
  }
}

template <class T>
void add_squares(const T* x, int64_t rows, int64_t cols, T* sums) {
  if (cols == 1) {
    for (int64_t row = 0; row < rows; ++row) sums[row] += x[row] * x[row];
    return;
  }
  // The same number of partial sums on every instruction set, so that all add in one order.
  constexpr int kPartials = 32;
  for (int64_t row = 0; row < rows; ++row, x += cols) {
    const int64_t whole = cols / kPartials * kPartials;
    T total = 0;
    if (whole > 0) {
      T partials[kPartials] = {};
      for (int64_t col = 0; col < whole; col += kPartials) {
        for (int i = 0; i < kPartials; ++i) partials[i] += x[col + i] * x[col + i];
      }
      for (int half = kPartials / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) partials[i] += partials[i + half];
      }
      total = partials[0];
    }
    for (int64_t col = whole; col < cols; ++col) total += x[col] * x[col];
    sums[row] += total;
  }
}

template <class T>
double sum_squares(const T* x, int64_t count) {
  constexpr int kPartials = 32;
  double partials[kPartials] = {};
  const auto square = [](double value) { return value * value; };
  const int64_t whole = count / kPartials * kPartials;
  for (int64_t first = 0; first < whole; first += kPartials) {
    for (int i = 0; i < kPartials; ++i) partials[i] += square(x[first + i]);
  }
  double total = 0;
  for (const double partial : partials) total += partial;
  for (int64_t i = whole; i < count; ++i) total += square(x[i]);
  return total;
}

template <class T>
constexpr Routines<T> kRoutines{.exact = kMultiplier<Exact<T>>,
                                .solve_tile = solve_tile<T>,
                                .transpose = transpose_rows<T>,
                                .mirror = mirror<T>,
                                .refresh_basis = refresh_basis<T>,
                                .add_squares = add_squares<T>,
                                .sum_squares = sum_squares<T>};

}  // namespace

extern const InstructionSet SHARDOPT_SIMD_NAME{.floats = kRoutines<float>,
                                               .doubles = kRoutines<double>,
                                               .tf32 = kMultiplier<Rounded<13>>,
                                               .bf16 = kMultiplier<Rounded<16>>,
                                               .decompose = decompose};

}  // namespace shardopt::kernels::cpu
