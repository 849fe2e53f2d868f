// Exact tests for shared memory. ATen's own give up on tensors that are not contiguous.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

bool overlap(const at::Tensor& a, const at::Tensor& b);
bool overlaps_itself(const at::Tensor& tensor);

}  // namespace shardopt::ops
