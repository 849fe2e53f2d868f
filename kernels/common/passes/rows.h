// The passes that only move numbers, and what all passes read and write through.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/common/elementwise.h"

namespace shardopt::kernels {

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  SHARDOPT_ELEMENTWISE T* operator[](int64_t row) const { return data + (row * stride); }
};

struct Bf16 {
  uint16_t bits;
};

template <class T>
SHARDOPT_ELEMENTWISE T widened(const T& value) {
  return value;
}

SHARDOPT_ELEMENTWISE float widened(const Bf16& value) {
  const uint32_t bits = uint32_t{value.bits} << 16U;
  float wide = 0;
  memcpy(&wide, &bits, sizeof bits);
  return wide;
}

// to ← from · *scale. A null `scale` is 1. It packs and unpacks the exchange's buffers.
template <class From, class T>
struct CopyPass {
  Rows<const From> from;
  Rows<T> to;
  const T* scale;

  [[nodiscard]] SHARDOPT_ELEMENTWISE auto line(int64_t row) const {
    return [from = from[row], to = to[row], factor = scale == nullptr ? T{1} : *scale](int64_t i) {
      to[i] = widened(from[i]) * factor;
    };
  }
};

// to ← gain · from + shift · I, for square matrices that lie one under another.
template <class T>
struct ShiftPass {
  Rows<const T> from;
  Rows<T> to;
  T gain, shift;

  [[nodiscard]] SHARDOPT_ELEMENTWISE auto line(int64_t row) const {
    return [from = from[row], to = to[row], diagonal = static_cast<int>(row % to.stride),
            gain = gain, shift = shift](int64_t i) {
      to[i] = (gain * from[i]) + (static_cast<int>(i) == diagonal ? shift : T{0});
    };
  }
};

}  // namespace shardopt::kernels
