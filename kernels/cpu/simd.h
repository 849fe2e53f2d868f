// The innermost CPU loops, built once for each instruction set and chosen at run time.
#pragma once

#include <cstdint>

namespace shardopt::kernels::cpu {

enum class Element : uint8_t { kFloat, kDouble, kBFloat16, kHalf };

// No instruction set has a larger tile than this.
constexpr int kMaxTileRows = 12;
constexpr int kMaxTileCols = 32;

// A few lines of a matrix: entry k of line i is data[lanes[i] + steps[k]].
struct Lines {
  const void* data;
  Element element;
  const int64_t* lanes;
  int64_t lane_count;
  const int64_t* steps;
  int64_t step_count;
  bool lanes_adjacent;
  bool steps_adjacent;
};

// Tiles of the output, side by side and of full width: row i starts at data + rows[i].
template <class T>
struct Tiles {
  T* data;
  const int64_t* rows;
  int64_t row_count;
  int64_t count;
  T alpha;
  T beta;
};

template <class T>
struct Routines {
  int64_t tile_rows;
  int64_t tile_cols;
  // Interleave lines into a panel, tile_rows or tile_cols wide; spare lanes hold filler.
  void (*pack_rows)(const Lines& lines, T* panel);
  void (*pack_cols)(const Lines& lines, T* panel);
  // tiles ← blend(row_panel · col_panels, tiles), with `panel_stride` from one panel to the next.
  void (*multiply_tiles)(int64_t depth, const T* row_panel, const T* col_panels,
                         int64_t panel_stride, const Tiles<T>& tiles);
  // Forward substitution for `count` rows of `col_panel`, the `solved` rows above them being done.
  void (*solve_tile)(int64_t solved, int64_t count, const T* row_panel, T* col_panel);
  // to[j · to_stride + i] = from[i · from_stride + j].
  void (*transpose)(const T* from, int64_t from_stride, int64_t rows, int64_t cols, T* to,
                    int64_t to_stride);
  // sums[i] += Σⱼ x[i, j]², for a contiguous (rows, cols).
  void (*add_squares)(const T* x, int64_t rows, int64_t cols, T* sums);
  double (*sum_squares)(const T* x, int64_t count);
  void (*difference_and_sum)(T* a, T* b, int64_t count, T scale);
};

struct InstructionSet {
  Routines<float> floats;
  Routines<double> doubles;
};

extern const InstructionSet kBaseline;
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;

}  // namespace shardopt::kernels::cpu
