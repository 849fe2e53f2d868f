// Walks tensors of one shape and any strides together, as few matrices with contiguous rows.
#pragma once

#include <c10/util/ArrayRef.h>

#include <array>
#include <cstdint>

#include "kernels/common/passes/rows.h"

namespace shardopt::kernels {

template <size_t kOperands>
struct Segment {
  int64_t rows = 1;
  int64_t cols = 1;
  std::array<int64_t, kOperands> offsets{};
  std::array<int64_t, kOperands> strides{};

  template <class T>
  [[nodiscard]] Rows<T> of(size_t operand, T* data) const {
    return {data + offsets[operand], strides[operand]};
  }
};

// An operand with no `strides` is contiguous.
template <size_t kOperands, class Visit>
void for_each_segment(c10::IntArrayRef sizes,
                      const std::array<c10::IntArrayRef, kOperands>& strides, const Visit& visit) {
  const auto stride = [&](size_t operand, size_t dim) {
    if (!strides[operand].empty()) return strides[operand][dim];
    int64_t inner = 1;
    for (const int64_t size : sizes.slice(dim + 1)) inner *= size;
    return inner;
  };
  const auto continues = [&](size_t dim, const auto& expected) {
    for (size_t operand = 0; operand < kOperands && sizes[dim] != 1; ++operand) {
      if (stride(operand, dim) != expected(operand)) return false;
    }
    return true;
  };

  Segment<kOperands> segment;
  size_t outer = sizes.size();
  while (outer > 0 && continues(outer - 1, [&](size_t) { return segment.cols; })) {
    segment.cols *= sizes[--outer];
  }
  for (size_t i = 0; i < kOperands && outer > 0; ++i) segment.strides[i] = stride(i, outer - 1);
  const auto next_row = [&](size_t operand) { return segment.rows * segment.strides[operand]; };
  while (outer > 0 && continues(outer - 1, next_row)) segment.rows *= sizes[--outer];

  int64_t count = segment.rows * segment.cols > 0 ? 1 : 0;
  for (const int64_t size : sizes.slice(0, outer)) count *= size;
  for (int64_t index = 0; index < count; ++index) {
    segment.offsets = {};
    int64_t rest = index;
    for (size_t dim = outer; dim-- > 0; rest /= sizes[dim]) {
      for (size_t i = 0; i < kOperands; ++i) {
        segment.offsets[i] += rest % sizes[dim] * stride(i, dim);
      }
    }
    visit(segment);
  }
}

}  // namespace shardopt::kernels
