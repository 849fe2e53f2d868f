// Packing: blocks of a matrix laid out in the order that the tile routines read them.
#pragma once

#include <array>
#include <vector>

#include "kernels/cpu/matrix.h"

namespace shardopt::kernels::cpu {

// Terms summed in one visit to a tile. Blocks start at multiples of this on every instruction set
// and thread count, so an entry's value does not depend on which other entries are computed.
constexpr int64_t kDepthBlock = 256;
// Rows packed at once, to stay in the last-level cache.
constexpr int64_t kRowBlock = 172 * int64_t{kMaxTileRows};
// Columns packed at once, to stay in L2.
template <class T>
constexpr int64_t kColBlock = 768 / sizeof(T);

// Memory that a thread keeps for packed blocks: about 2 MB in fp32, whatever the problem's size.
template <class T>
class PanelBuffer {
 public:
  T* reserve(int64_t count) {
    const size_t lines = (count * sizeof(T) / sizeof(CacheLine)) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return lines_.front().values.data();
  }

 private:
  struct alignas(64) CacheLine {
    std::array<T, 64 / sizeof(T)> values;
  };
  std::vector<CacheLine> lines_;
};

// Packs matrix[rows, depth] as panels of `width` rows, each depth.size() long. Of a triangular
// matrix only the part that a tile will read is filled, with zeros across the diagonal.
template <class T>
void pack_panels(const Matrix& matrix, Range rows, Range depth, int64_t width,
                 void (*pack)(const Lines&, T*), T* panels) {
  std::array<int64_t, kDepthBlock> steps;
  std::array<int64_t, kMaxTileCols> lanes;
  matrix.cols.offsets(depth, steps.data());
  const bool steps_adjacent = matrix.cols.adjacent(depth);

  for (int64_t index = 0; index < rows.pieces(width); ++index) {
    const Range lines = rows.piece(index, width);
    const Range held = held_columns(matrix.structure, lines, depth);
    if (held.empty()) continue;
    T* panel = panels + (index * width * depth.size());
    const int64_t skipped = held.begin - depth.begin;
    matrix.rows.offsets(lines, lanes.data());
    pack({matrix.data, matrix.element, lanes.data(), lines.size(), steps.data() + skipped,
          held.size(), matrix.rows.adjacent(lines), steps_adjacent},
         panel + (skipped * width));
    if (matrix.structure == Structure::kDense) continue;
    for (int64_t col = std::max(held.begin, lines.begin); col < std::min(held.end, lines.end);
         ++col) {
      for (int64_t row = lines.begin; row < lines.end; ++row) {
        if (holds(matrix.structure, row, col)) continue;
        panel[((col - depth.begin) * width) + row - lines.begin] = 0;
      }
    }
  }
}

}  // namespace shardopt::kernels::cpu
