#pragma once

#include "kernels/common/passes/all.h"

namespace shardopt::kernels::cpu {

void run_jobs(std::span<const AnyJob> jobs);

}  // namespace shardopt::kernels::cpu
