#pragma once

#include "kernels/common/gemm_call.h"

namespace shardopt::kernels::cuda {

// An fp32 output, from fp32 or bf16 inputs, at the precision in force.
void gemm(const vendor::GemmCall& call);

}  // namespace shardopt::kernels::cuda
