// KL-Shampoo's factors (Lin et al. 2025, arXiv:2509.03378): each moves toward the Gram matrix of
// the gradient whitened by all the others. The state has a "factor", a "basis" Q and "eigenvalues"
// λ = diag(Qᵀ · factor · Q) for each dimension.
#pragma once

#include "ops/steps/stack.h"

namespace shardopt::ops::steps {

// A lone factor has nothing to whiten by, so it has no eigenvalues, and is Shampoo's.
bool has_eigenvalues(const Stack& stack);

// Sets λ from the factors, after the bases have changed.
void estimate_eigenvalues(const Stack& stack);

// Moves the factors and λ, whitening by max(λ, eps). Returns `grad` in the bases, in new memory.
at::Tensor rotate_and_accumulate_kl(const Stack& stack, const at::Tensor& grad,
                                    at::TensorList bases, double beta, double eps);

}  // namespace shardopt::ops::steps
