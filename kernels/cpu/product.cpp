// A blocked product after Goto and van de Geijn: each operand is packed once, and a register tile
// sweeps the packed blocks. Tiling a triangle over a vendor's GEMM packs them again for each tile.
#include "kernels/cpu/product.h"

#include "kernels/cpu/panels.h"
#include "kernels/cpu/threads.h"

namespace shardopt::kernels::cpu {
namespace {

// The part of `lines` that has terms in `depth`, in whole tiles: a tile has to cover the same
// entries on every visit, or some would miss the first one, which applies beta.
Range tiles_reached(Structure structure, Range depth, Range lines, int64_t tile) {
  const Range held = held_columns(structure, depth, lines);
  if (held.empty()) return held;
  const int64_t begin = held.begin - ((held.begin - lines.begin) % tile);
  return {begin, std::min(lines.end, begin + (Range{begin, held.end}.pieces(tile) * tile))};
}

constexpr int64_t kMirrorWidth = 16;
constexpr int64_t kTaskCols = 2 * int64_t{kMaxTileCols};

// Copies the entries above the diagonal in `cols` to their places below it.
template <class T>
void mirror(const Routines<T>& simd, const Matrix& square, Range cols) {
  T* data = static_cast<T*>(square.data);
  const int64_t row_stride = square.rows.offset(1);
  const int64_t col_stride = square.cols.offset(1);
  const int64_t fast_rows = col_stride == 1 ? cols.begin : 0;
  simd.transpose(data + cols.begin, row_stride, fast_rows, cols.size(),
                 data + (cols.begin * row_stride), row_stride);
  for (int64_t col = cols.begin; col < cols.end; ++col) {
    for (int64_t row = fast_rows; row < col; ++row) {
      data[(col * row_stride) + (row * col_stride)] = data[(row * row_stride) + (col * col_stride)];
    }
  }
}

template <class T>
class Product {
 public:
  Product(const Routines<T>& simd, const Matrix& out, const Matrix& left, const Matrix& right_t,
          T alpha, T beta)
      : simd_(simd),
        out_(out),
        left_(left),
        right_t_(right_t),
        alpha_(alpha),
        beta_(beta),
        threads_(threads_for(out.rows.size() * out.cols.size() * left.cols.size())) {}

  void run() const {
    const Range rows = out_.rows.all();
    const Range depth = left_.cols.all();
    // An empty sum still scales the output.
    const int64_t depth_blocks = std::max<int64_t>(1, depth.pieces(kDepthBlock));
    for (int64_t block = 0; block < rows.pieces(kRowBlock); ++block) {
      for (int64_t step = 0; step < depth_blocks; ++step) {
        add_terms(rows.piece(block, kRowBlock), depth.piece(step, kDepthBlock));
      }
    }
    if (out_.structure == Structure::kSymmetric) {
      run_tasks(rows.pieces(kMirrorWidth), threads_,
                [&](int64_t index) { mirror(simd_, out_, rows.piece(index, kMirrorWidth)); });
    }
  }

 private:
  // Packed panels, and the rows or columns of the output that they stand for.
  struct Panels {
    const T* data;
    Range lines;
  };

  // Adds the terms `depth` to the rows `block` of the output.
  void add_terms(Range block, Range depth) const {
    const int64_t height = simd_.tile_rows;
    const Range block_cols = held_columns(out_.structure, block, out_.cols.all());
    const Range rows = tiles_reached(transpose(left_.structure), depth, block, height);
    const Range cols =
        tiles_reached(transpose(right_t_.structure), depth, block_cols, simd_.tile_cols);
    if (rows.empty() || cols.empty()) return;

    thread_local PanelBuffer<T> buffer;
    T* packed = buffer.reserve(rows.pieces(height) * height * depth.size());
    const int64_t share = rows.pieces(height * threads_) * height;
    run_tasks(rows.pieces(share), threads_, [&](int64_t index) {
      pack_panels(left_, rows.piece(index, share), depth, height, simd_.pack_rows,
                  packed + (index * share * depth.size()));
    });

    // Threads share the packed rows and pack their own columns. Narrow outputs split by rows too.
    const int64_t wanted = threads_ == 1 ? 1 : 4 * threads_;
    const int64_t width = std::min(kColBlock<T>, cols.pieces(kTaskCols * wanted) * kTaskCols);
    const int64_t col_tasks = cols.pieces(width);
    const int64_t row_tasks = Range{0, threads_}.pieces(col_tasks);
    const int64_t task_rows = rows.pieces(height * row_tasks) * height;
    run_tasks(col_tasks * row_tasks, threads_, [&](int64_t index) {
      // Last columns first: in an upper triangle they are the longest tasks.
      const Range task_cols = cols.piece(col_tasks - 1 - (index / row_tasks), width);
      const int64_t part = index % row_tasks;
      sweep({packed + (part * task_rows * depth.size()), rows.piece(part, task_rows)}, task_cols,
            depth);
    });
  }

  void sweep(Panels rows, Range cols, Range depth) const {
    const int64_t height = simd_.tile_rows;
    const int64_t width = simd_.tile_cols;
    thread_local PanelBuffer<T> buffer;
    T* packed = buffer.reserve(cols.pieces(width) * width * depth.size());
    pack_panels(right_t_, cols, depth, width, simd_.pack_cols, packed);

    std::array<int64_t, kColBlock<T>> col_offsets;
    std::array<int64_t, kMaxTileRows> row_offsets;
    out_.cols.offsets(cols, col_offsets.data());
    for (int64_t i = 0; i < rows.lines.pieces(height); ++i) {
      const Panels row_panel{rows.data + (i * height * depth.size()), rows.lines.piece(i, height)};
      const Range held = tiles_reached(out_.structure, row_panel.lines, cols, width);
      if (held.empty()) continue;
      out_.rows.offsets(row_panel.lines, row_offsets.data());
      const T* panel = packed + ((held.begin - cols.begin) * depth.size());
      for (int64_t col = held.begin; col < held.end;) {
        // Tiles go in one call while they need the same terms and can be stored in place.
        const Range rest{col, col + ((held.end - col) / width * width)};
        const bool together = right_t_.structure == Structure::kDense && !rest.empty() &&
                              in_place(row_panel.lines, rest);
        const Range span = together ? rest : Range{col, std::min(held.end, col + width)};
        add_tiles(row_panel, {panel, span}, depth, row_offsets.data(),
                  &col_offsets[col - cols.begin]);
        panel += span.size() * depth.size();
        col = span.end;
      }
    }
  }

  // Below a symmetric output's diagonal anything may be written: the mirror replaces it.
  [[nodiscard]] bool in_place(Range rows, Range cols) const {
    return (out_.structure == Structure::kSymmetric || holds_all(out_.structure, rows, cols)) &&
           out_.cols.adjacent(cols);
  }

  void add_tiles(Panels rows, Panels cols, Range depth, const int64_t* row_offsets,
                 const int64_t* col_offsets) const {
    const Range all = needed_depth(left_.structure, transpose(right_t_.structure), rows.lines,
                                   cols.lines, left_.cols.all());
    const Range terms{std::max(all.begin, depth.begin), std::min(all.end, depth.end)};
    if (terms.empty() && !depth.empty()) return;

    const int64_t width = simd_.tile_cols;
    const int64_t skipped = terms.begin - depth.begin;
    const T beta = terms.begin == all.begin ? beta_ : T{1};
    const auto multiply_into = [&](T* first, const int64_t* offsets) {
      simd_.multiply_tiles(
          terms.size(), rows.data + (skipped * simd_.tile_rows), cols.data + (skipped * width),
          width * depth.size(),
          {first, offsets, rows.lines.size(), cols.lines.pieces(width), alpha_, beta});
    };
    T* data = static_cast<T*>(out_.data);
    if (cols.lines.size() >= width && in_place(rows.lines, cols.lines)) {
      multiply_into(data + col_offsets[0], row_offsets);
      return;
    }

    // A ragged or scattered tile goes through a whole one, so that it is rounded the same way.
    thread_local std::array<T, size_t{kMaxTileRows} * kMaxTileCols> whole{};
    const auto for_each_entry = [&](const auto& visit) {
      for (int64_t i = 0; i < rows.lines.size(); ++i) {
        const Range held = held_columns(out_.structure, rows.lines.piece(i, 1), cols.lines);
        for (int64_t j = held.begin - cols.lines.begin; j < held.end - cols.lines.begin; ++j) {
          visit(whole[kWholeTileRows[i] + j], data[row_offsets[i] + col_offsets[j]]);
        }
      }
    };
    if (beta != 0) for_each_entry([](T& copy, const T& entry) { copy = entry; });
    multiply_into(whole.data(), kWholeTileRows.data());
    for_each_entry([](const T& copy, T& entry) { entry = copy; });
  }

  static constexpr auto kWholeTileRows = [] {
    std::array<int64_t, kMaxTileRows> offsets{};
    for (int64_t row = 0; row < kMaxTileRows; ++row) offsets[row] = row * kMaxTileCols;
    return offsets;
  }();

  const Routines<T>& simd_;
  const Matrix& out_;
  const Matrix& left_;
  const Matrix& right_t_;
  T alpha_;
  T beta_;
  int64_t threads_;
};

}  // namespace

template <class T>
void multiply(const Routines<T>& simd, const Matrix& out, const Matrix& left, const Matrix& right,
              T alpha, T beta) {
  // Tiles store along rows, so a column-major output is computed as its transpose.
  if (out.rows.run() > out.cols.run()) {
    Product<T>(simd, out.t(), right.t(), left, alpha, beta).run();
  } else {
    Product<T>(simd, out, left, right.t(), alpha, beta).run();
  }
}

template void multiply(const Routines<float>&, const Matrix&, const Matrix&, const Matrix&, float,
                       float);
template void multiply(const Routines<double>&, const Matrix&, const Matrix&, const Matrix&, double,
                       double);

}  // namespace shardopt::kernels::cpu
