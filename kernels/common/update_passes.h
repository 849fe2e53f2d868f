// The optimizers' elementwise passes, as functors of an index that a CPU loop or a CUDA kernel
// calls. They are built without contraction into fused multiply-adds, so that an entry's value does
// not depend on whether it falls in a vector or a loop's tail, and hence not on the sharding.
//
// A NaN in an update means "leave this weight alone". That is how a skipped step travels from a
// matrix's owner to its shards.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <variant>

#include "kernels/common/elementwise.h"

namespace shardopt::kernels {

// Adam's moments, and in place of the gradient its direction, scale · m / (root_scale · √v + eps).
template <class T>
struct AdamPass {
  T* grad;
  T* exp_avg;
  T* exp_avg_sq;
  T gain1, gain2, scale, root_scale, eps;  // a gain is 1 − beta

  SHARDOPT_ELEMENTWISE void operator()(int64_t i) const {
    const T g = grad[i];
    const T poison = (g * g) * 0;  // NaN if the square is not finite
    const bool usable = poison == 0;
    const T m = exp_avg[i] + (gain1 * (g - exp_avg[i]));
    const T v = exp_avg_sq[i] + (gain2 * ((g * g) - exp_avg_sq[i]));
    exp_avg[i] = usable ? m : exp_avg[i];
    exp_avg_sq[i] = usable ? v : exp_avg_sq[i];
    grad[i] = (scale * m / ((root_scale * std::sqrt(v)) + eps)) + poison;
  }
};

// weight ← keep · weight − lr · update.
template <class T>
SHARDOPT_ELEMENTWISE T stepped(T weight, T update, T keep, T lr) {
  return std::isnan(update) ? weight : (keep * weight) - (lr * update);
}

template <class T>
struct StepPass {
  T* weight;
  const T* update;
  T keep, lr;

  SHARDOPT_ELEMENTWISE void operator()(int64_t i) const {
    weight[i] = stepped(weight[i], update[i], keep, lr);
  }
};

// Where the entries of a contiguous piece lie in the flattened whole parameter.
struct GlobalIndex {
  static constexpr int kMaxDims = 8;
  int64_t first;
  int dims;
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  SHARDOPT_ELEMENTWISE int64_t operator()(int64_t i) const {
    int64_t index = first;
    for (int dim = dims - 1; dim > 0; --dim) {
      index += i % sizes[dim] * strides[dim];
      i /= sizes[dim];
    }
    return index + (i * strides[0]);
  }
};

// The `index`-th number of SplitMix64 (Steele, Lea and Flood 2014): any one costs the same.
SHARDOPT_ELEMENTWISE uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + ((index + 1) * 0x9e3779b97f4a7c15U);
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

// StepPass for bf16 weights, rounded up or down with the odds that make the mean exact.
struct RoundedStepPass {
  uint16_t* weight;
  const float* update;
  float keep, lr;
  uint64_t seed;
  GlobalIndex global;

  SHARDOPT_ELEMENTWISE void operator()(int64_t i) const {
    uint32_t bits = uint32_t{weight[i]} << 16U;
    float value = 0;
    memcpy(&value, &bits, sizeof bits);
    value = stepped(value, update[i], keep, lr);
    memcpy(&bits, &value, sizeof bits);
    if (std::isnan(value)) bits = 0x7fc00000U;  // a GPU's NaN is all ones, and would carry to −0
    weight[i] = (bits + static_cast<uint32_t>(random_bits(seed, global(i)) >> 48U)) >> 16U;
  }
};

using UpdatePass = std::variant<AdamPass<float>, AdamPass<double>, StepPass<float>,
                                StepPass<double>, RoundedStepPass>;

}  // namespace shardopt::kernels
