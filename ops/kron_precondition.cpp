#include "ops/kron_precondition.h"

#include "ops/groups.h"
#include "ops/kron_factors.h"
#include "ops/registration.h"
#include "ops/tensors.h"

namespace shardopt::ops {

at::Tensor kron_precondition(const at::Tensor& grad, at::TensorList factors) {
  const Checks checks("kron_precondition", {grad, "grad"});
  const int64_t batch_dims = check_kron_factors(checks, factors);
  at::Tensor out = empty_state(grad);
  for_each_group(grad, batch_dims, [&](const Group& group) {
    apply_kron_factors(group(out), group(grad), kron_factors(group(factors), batch_dims),
                       /*squared=*/true);
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(shardopt, library) {
  define<kron_precondition>(library, "kron_precondition(Tensor grad, Tensor[] factors) -> Tensor");
}

}  // namespace shardopt::ops
