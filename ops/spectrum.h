#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

struct Spectrum {
  at::Tensor values;   // ascending
  at::Tensor vectors;  // in columns
};

// The eigendecomposition of symmetric matrices. One that is not finite gives NaN and not an error:
// in a sharded batch only some ranks would raise, and the others would wait for them.
// It waits for the device, so no CUDA graph can hold an op that calls it.
Spectrum decompose(const at::Tensor& matrices);

}  // namespace shardopt::ops
