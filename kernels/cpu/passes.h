#pragma once

#include "kernels/common/ranges.h"
#include "kernels/common/update_passes.h"

namespace shardopt::kernels::cpu {

void run_span(const UpdatePass& pass, Range span);

}  // namespace shardopt::kernels::cpu
