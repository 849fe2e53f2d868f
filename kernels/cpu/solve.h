#pragma once

#include "kernels/cpu/matrix.h"

namespace shardopt::kernels::cpu {

// x ← lower⁻¹ · x. The rows of `x`, and both axes of `lower`, are single tensor dimensions.
template <class T>
void solve(const Routines<T>& simd, const Matrix& x, const Matrix& lower);

}  // namespace shardopt::kernels::cpu
