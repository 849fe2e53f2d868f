// Blocked forward substitution: solve a diagonal block on packed panels, then subtract its share
// from the rows below with one product.
#include "kernels/cpu/solve.h"

#include "kernels/cpu/panels.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/threads.h"

namespace shardopt::kernels::cpu {
namespace {

template <class T>
Matrix take_rows(const Matrix& matrix, Range rows) {
  Axis axis;
  axis.append(rows.size(), matrix.rows.offset(1));
  return {static_cast<T*>(matrix.data) + matrix.rows.offset(rows.begin), matrix.element, axis,
          matrix.cols, Structure::kDense};
}

template <class T>
Matrix take_block(const Matrix& matrix, Range rows, Range cols) {
  return take_rows<T>(take_rows<T>(matrix, rows).t(), cols).t();
}

template <class T>
void unpack_panel(const Routines<T>& simd, const T* panel, const Matrix& x, Range cols) {
  T* data = static_cast<T*>(x.data);
  const int64_t size = x.rows.size();
  const int64_t row_stride = x.rows.offset(1);
  if (row_stride == 1 && x.cols.is_single()) {
    simd.transpose(panel, simd.tile_cols, size, cols.size(), data + x.cols.offset(cols.begin),
                   x.cols.offset(1));
    return;
  }
  std::array<int64_t, kMaxTileCols> offsets;
  x.cols.offsets(cols, offsets.data());
  const bool adjacent = x.cols.adjacent(cols);
  for (int64_t row = 0; row < size; ++row, panel += simd.tile_cols, data += row_stride) {
    if (adjacent) {
      std::copy_n(panel, cols.size(), data + offsets[0]);
    } else {
      for (int64_t j = 0; j < cols.size(); ++j) data[offsets[j]] = panel[j];
    }
  }
}

template <class T>
void solve_block(const Routines<T>& simd, const Matrix& x, Matrix lower) {
  const Range rows = x.rows.all();
  const int64_t height = simd.tile_rows;
  thread_local PanelBuffer<T> lower_buffer;
  T* packed = lower_buffer.reserve(rows.pieces(height) * height * rows.size());
  lower.structure = Structure::kLower;
  pack_panels(lower, rows, rows, height, simd.pack_rows, packed);

  const Matrix x_t = x.t();
  const Range cols = x.cols.all();
  const int64_t threads = threads_for(rows.size() * rows.size() * cols.size());
  const int64_t share = cols.pieces(simd.tile_cols * threads) * simd.tile_cols;
  run_tasks(cols.pieces(share), threads, [&](int64_t task) {
    thread_local PanelBuffer<T> buffer;
    T* panel = buffer.reserve(simd.tile_cols * rows.size());
    const Range own = cols.piece(task, share);
    for (int64_t j = 0; j < own.pieces(simd.tile_cols); ++j) {
      const Range panel_cols = own.piece(j, simd.tile_cols);
      pack_panels(x_t, panel_cols, rows, simd.tile_cols, simd.pack_cols, panel);
      for (int64_t i = 0; i < rows.pieces(height); ++i) {
        const Range tile = rows.piece(i, height);
        simd.solve_tile(tile.begin, tile.size(), packed + (tile.begin * rows.size()), panel);
      }
      unpack_panel(simd, panel, x, panel_cols);
    }
  });
}

}  // namespace

template <class T>
void solve(const Routines<T>& simd, const Matrix& x, const Matrix& lower) {
  const Range rows = x.rows.all();
  for (int64_t index = 0; index < rows.pieces(kDepthBlock); ++index) {
    const Range block = rows.piece(index, kDepthBlock);
    const Range below{block.end, rows.end};
    const Matrix solved = take_rows<T>(x, block);
    solve_block(simd, solved, take_block<T>(lower, block, block));
    if (below.empty()) break;
    multiply(simd, take_rows<T>(x, below), take_block<T>(lower, below, block), solved, T{-1}, T{1});
  }
}

template void solve(const Routines<float>&, const Matrix&, const Matrix&);
template void solve(const Routines<double>&, const Matrix&, const Matrix&);

}  // namespace shardopt::kernels::cpu
