#include "ops/inverse_root.h"

#include <cmath>

#include "ops/groups.h"
#include "ops/registration.h"
#include "ops/spectrum.h"
#include "ops/tensors.h"

namespace shardopt::ops {

at::Tensor inverse_root(const at::Tensor& factor, double root, double eps) {
  const Checks checks("inverse_root", {factor, "factor"});
  checks.state({factor, "factor"});
  checks.square_matrices({factor, "factor"});
  checks.require(root > 0 && std::isfinite(root), "root is ", root, " but must be positive");
  checks.require(eps >= 0 && std::isfinite(eps), "eps is ", eps, " but must be zero or positive");

  at::Tensor out = empty_state(factor);
  for_each_group(factor, factor.dim() - 2, [&](const Group& group) {
    const at::Tensor result = group(out);
    const at::Tensor values = decompose(result, group(factor));
    // Rounding leaves a singular factor's zero eigenvalues slightly negative, often below −eps.
    values.clamp_min_(0).add_(eps).pow_(-0.5 / root);
    const kernels::Unfolding half = kernels::matrices(result.mul(values.unsqueeze(-1)));
    kernels::multiply(kernels::matrices(result, kernels::Structure::kSymmetric), half.t(), half);
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(shardopt, library) {
  define<inverse_root>(library, "inverse_root(Tensor factor, float root, float eps) -> Tensor",
                       {at::Tag::cudagraph_unsafe});
}

}  // namespace shardopt::ops
