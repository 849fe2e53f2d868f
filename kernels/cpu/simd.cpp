// Built once for each instruction set. CMake gives the table's name (SHARDOPT_SIMD_NAME) and the
// vector width (SHARDOPT_SIMD_BYTES).
#include "kernels/cpu/simd.h"

#include <type_traits>

#include "kernels/common/elementwise.h"
#include "kernels/cpu/simd_vector.h"

namespace shardopt::kernels::cpu {
namespace {

// A tile is kRows × 2 vectors: 12 of 16 registers, or 24 of AVX-512's 32.
constexpr int kRows = SHARDOPT_SIMD_BYTES == 64 ? 12 : 6;
template <class T>
constexpr int kLanes = SHARDOPT_SIMD_BYTES / sizeof(T);
template <class T>
constexpr int kCols = 2 * kLanes<T>;
template <class T>
using Register = Vector<T, kLanes<T>>;

static_assert(kRows <= kMaxTileRows && kCols<float> <= kMaxTileCols);

// The start of the group of four at `lane`. The last group of a panel may overlap the one before.
template <int kWidth>
constexpr int quad_start(int lane) {
  return lane + 4 <= kWidth ? lane : kWidth - 4;
}

template <class T, int kWidth, class Source>
void pack_from(const Lines& lines, T* panel) {
  const auto* data = static_cast<const Source*>(lines.data);
  const int64_t* lanes = lines.lanes;
  const int64_t* steps = lines.steps;
  const int64_t count = lines.step_count;
  int64_t step = 0;
  if (lines.lane_count == kWidth && lines.lanes_adjacent) {
    constexpr int kChunk = kWidth % kLanes<T> == 0 ? kLanes<T> : 2;
    data += lanes[0];
    for (; step < count; ++step, panel += kWidth) {
      const Source* from = data + steps[step];
      // The hardware does not follow strides this long; ask for what the next panels will read.
      __builtin_prefetch(from + kWidth + 16, 0, 2);
#pragma GCC unroll 8
      for (int lane = 0; lane < kWidth; lane += kChunk) {
        store(panel + lane, widen<kChunk>(from + lane));
      }
    }
  } else if (lines.steps_adjacent) {
    const Source* starts[kWidth];
    for (int lane = 0; lane < kWidth; ++lane) {
      starts[lane] = data + lanes[lane < lines.lane_count ? lane : 0] + steps[0];
    }
    for (; step + 4 <= count; step += 4, panel += 4 * kWidth) {
#pragma GCC unroll 8
      for (int lane = 0; lane < kWidth; lane += 4) {
        const int first = quad_start<kWidth>(lane);
        transpose_block<T>([&](int64_t i) { return starts[first + i] + step; },
                           [&](int64_t i) { return panel + (i * kWidth) + first; });
      }
    }
  }
  const int64_t lane_count = lines.lane_count;
  for (; step < count; ++step, panel += kWidth) {
    const Source* from = data + steps[step];
    std::memset(panel, 0, kWidth * sizeof(T));
    for (int64_t lane = 0; lane < lane_count; ++lane) panel[lane] = widen<1>(from + lanes[lane])[0];
  }
}

template <class T, int kWidth>
void pack(const Lines& lines, T* panel) {
  if constexpr (std::is_same_v<T, float>) {
    if (lines.element == Element::kBFloat16) return pack_from<T, kWidth, BFloat16>(lines, panel);
    if (lines.element == Element::kHalf) return pack_from<T, kWidth, Half>(lines, panel);
  }
  pack_from<T, kWidth, T>(lines, panel);
}

template <class T>
struct Sums {
  Register<T> left[kRows];
  Register<T> right[kRows];
};

template <class T>
[[gnu::always_inline]] inline Sums<T> panel_product(int64_t depth, const T* row_panel,
                                                    const T* col_panel) {
  Sums<T> sums{};
#pragma GCC unroll 4
  for (int64_t step = 0; step < depth; ++step, row_panel += kRows, col_panel += kCols<T>) {
    const auto left = load<Register<T>>(col_panel);
    const auto right = load<Register<T>>(col_panel + kLanes<T>);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      sums.left[row] += row_panel[row] * left;
      sums.right[row] += row_panel[row] * right;
    }
  }
  return sums;
}

template <class T>
[[gnu::always_inline]] inline void blend_into(T* out, const Register<T>& sum, T alpha, T beta) {
  auto value = load<Register<T>>(out);
  blend(value, sum, alpha, beta);
  store(out, value);
}

template <class T>
void multiply_tiles(int64_t depth, const T* row_panel, const T* col_panels, int64_t panel_stride,
                    const Tiles<T>& tiles) {
  T* data = tiles.data;
  for (int64_t tile = 0; tile < tiles.count; ++tile, data += kCols<T>, col_panels += panel_stride) {
    for (int64_t row = 0; row < tiles.row_count; ++row) {
      __builtin_prefetch(data + tiles.rows[row] + kCols<T> - 1, 1);
    }
    const Sums<T> sums = panel_product(depth, row_panel, col_panels);
    const auto [first, rows, row_count, count, alpha, beta] = tiles;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      if (row == row_count) break;
      T* out = data + rows[row];
      blend_into(out, sums.left[row], alpha, beta);
      blend_into(out + kLanes<T>, sums.right[row], alpha, beta);
    }
  }
}

template <class T>
void solve_tile(int64_t solved, int64_t count, const T* row_panel, T* col_panel) {
  Sums<T> sums = panel_product(solved, row_panel, col_panel);
  row_panel += solved * kRows;
  col_panel += solved * kCols<T>;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row, row_panel += kRows, col_panel += kCols<T>) {
    if (row == count) return;
    const Register<T> left = (load<Register<T>>(col_panel) - sums.left[row]) / row_panel[row];
    const Register<T> right =
        (load<Register<T>>(col_panel + kLanes<T>) - sums.right[row]) / row_panel[row];
    store(col_panel, left);
    store(col_panel + kLanes<T>, right);
#pragma GCC unroll 12
    for (int below = row + 1; below < kRows; ++below) {
      sums.left[below] += row_panel[below] * left;
      sums.right[below] += row_panel[below] * right;
    }
  }
}

template <class T>
void transpose_rows(const T* from, int64_t from_stride, int64_t rows, int64_t cols, T* to,
                    int64_t to_stride) {
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_cols = cols / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t col = 0; col < whole_cols; col += 4) {
      transpose_block<T>([&](int64_t i) { return from + ((row + i) * from_stride) + col; },
                         [&](int64_t i) { return to + ((col + i) * to_stride) + row; });
    }
  }
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t row = col < whole_cols ? whole_rows : 0; row < rows; ++row) {
      to[(col * to_stride) + row] = from[(row * from_stride) + col];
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
void difference_and_sum_all(T* __restrict a, T* __restrict b, int64_t count, T scale) {
  for (int64_t i = 0; i < count; ++i) difference_and_sum(a[i], b[i], scale);
}

template <class T>
constexpr Routines<T> kRoutines{.tile_rows = kRows,
                                .tile_cols = kCols<T>,
                                .pack_rows = pack<T, kRows>,
                                .pack_cols = pack<T, kCols<T>>,
                                .multiply_tiles = multiply_tiles<T>,
                                .solve_tile = solve_tile<T>,
                                .transpose = transpose_rows<T>,
                                .add_squares = add_squares<T>,
                                .sum_squares = sum_squares<T>,
                                .difference_and_sum = difference_and_sum_all<T>};

}  // namespace

extern const InstructionSet SHARDOPT_SIMD_NAME{kRoutines<float>, kRoutines<double>};

}  // namespace shardopt::kernels::cpu
