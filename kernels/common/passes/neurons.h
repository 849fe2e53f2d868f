// The pass over the rows of a stack's matrices, which are a layer's neurons.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/passes/moments.h"

namespace shardopt::kernels {

// Moves each row's running mean square, and gives the factor that divides the row by its root. A
// row of the pass is a member, and a column is one of that member's `rows`.
template <class T>
struct RowMomentPass {
  Norms norms;  // of every row
  T* mean_sq;
  T* factors;
  double* scaled_norms;  // what `norms` will be after the factors
  const int64_t* steps;
  int64_t rows;
  T per_entry, gain, eps;

  [[nodiscard]] static constexpr std::tuple<> operands() { return {}; }
  [[nodiscard]] SHARDOPT_ELEMENTWISE auto line(int64_t member) const {
    // With this in the factor, no scaled row has a mean square above 1, and fp16 holds it.
    return [this, first = member * rows, live = steps[member] != 0,
            most = std::sqrt(gain)](int64_t row) {
      const int64_t i = first + row;
      const double squared = norms.squared(i);
      if (live) mean_sq[i] += gain * ((per_entry * static_cast<T>(squared)) - mean_sq[i]);
      const T factor = most / (std::sqrt(mean_sq[i]) + eps);
      factors[i] = factor;
      scaled_norms[i] = squared * factor * factor;
    };
  }
};

}  // namespace shardopt::kernels
