#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/simd.h"

namespace shardopt::kernels::cpu {

// The CPU back end on one instruction set. The registered one uses the best that ATen finds.
std::unique_ptr<Backend> make_backend(const InstructionSet& simd);

}  // namespace shardopt::kernels::cpu
