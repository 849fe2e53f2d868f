// The pass that merges one strip of a product into a triangular or symmetric output.
#pragma once

#include <cstdint>

#include "kernels/common/elementwise.h"

namespace shardopt::kernels {

template <class T>
struct StripBlend {
  const T* strip;  // contiguous (batch, rows, cols)
  int64_t batch, rows, cols;
  int64_t first_row, first_col;  // where the strip lies in the output
  T* out;
  int64_t batch_stride, row_stride, col_stride;
  Structure structure;
  T alpha, beta;
  const T* weight;      // if not null, stands for alpha = *weight, beta = 1 − *weight
  const int64_t* gate;  // if not null, 0 for the members that are left alone

  // Blends the strip's entry (row, col) into the output, and returns the new value there.
  [[nodiscard]] SHARDOPT_ELEMENTWISE T merge(int64_t member, int64_t row, int64_t col) const {
    if (row >= rows || col >= cols || !holds(structure, first_row + row, first_col + col)) return 0;
    T& entry = at(member, first_row + row, first_col + col);
    if (gate != nullptr && gate[member] == 0) return entry;
    const T product = strip[(((member * rows) + row) * cols) + col];
    if (weight != nullptr) {
      blend(entry, product, *weight, 1 - *weight);
    } else {
      blend(entry, product, alpha, beta);
    }
    return entry;
  }

  // Writes what `merge` returned for (row, col) to the other side of a symmetric output.
  SHARDOPT_ELEMENTWISE void mirror(int64_t member, int64_t row, int64_t col, T value) const {
    if (structure != Structure::kSymmetric || row >= rows || col >= cols) return;
    if (first_row + row < first_col + col) at(member, first_col + col, first_row + row) = value;
  }

 private:
  [[nodiscard]] SHARDOPT_ELEMENTWISE T& at(int64_t member, int64_t row, int64_t col) const {
    return out[(member * batch_stride) + (row * row_stride) + (col * col_stride)];
  }
};

}  // namespace shardopt::kernels
