// Mode products: a tensor multiplied by a matrix along one of its dimensions.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/unfolding.h"

namespace shardopt::ops {

struct Mode {
  int64_t dim;
  kernels::Unfolding matrix;
};

// out ← x with each of the square `modes` applied in turn. Two or more pass through `scratch`,
// which is shaped like `out`, and is allocated if it is needed and undefined.
void apply_modes(const at::Tensor& out, const at::Tensor& x, int64_t batch_dims,
                 c10::ArrayRef<Mode> modes, at::Tensor scratch = {});

// x₍dim₎ ← matrix · x₍dim₎ for a `matrix` of any height: what a sharded `project` is made of.
at::Tensor mode_product(const at::Tensor& x, const at::Tensor& matrix, int64_t dim);

}  // namespace shardopt::ops
