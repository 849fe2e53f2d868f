#include "ops/kron_factors.h"

#include <ATen/ops/mul.h>

#include "ops/modes.h"
#include "ops/tensors.h"

namespace shardopt::ops {

int64_t check_kron_factors(const Checks& checks, at::TensorList factors) {
  const int64_t batch_dims = checks.batch_dims(factors.size(), "factors");
  for (const KronFactor& factor : kron_factors(factors, batch_dims)) {
    const Argument argument{factor.tensor, "factors", factor.dim - batch_dims};
    checks.state(argument);
    const c10::SymDimVector triangular = checks.shape_for(batch_dims, factor.dim, 2);
    const c10::SymDimVector diagonal = checks.shape_for(batch_dims, factor.dim, 1);
    checks.require(has_shape(factor.tensor, factor.diagonal() ? diagonal : triangular), argument,
                   " has shape ", factor.tensor.sym_sizes(), " but must be ", triangular,
                   " (triangular) or ", diagonal, " (diagonal) for dimension ", factor.dim,
                   " of grad");
  }
  return batch_dims;
}

at::Tensor KronFactor::along(const at::Tensor& grad) const {
  at::DimVector shape(tensor.sizes().slice(0, batch_dims));
  shape.resize(grad.dim(), 1);
  shape[dim] = tensor.size(-1);
  return tensor.view(shape);
}

std::vector<KronFactor> kron_factors(at::TensorList factors, int64_t batch_dims) {
  std::vector<KronFactor> described;
  int64_t dim = batch_dims;
  for (const at::Tensor& tensor : factors) described.push_back({tensor, batch_dims, dim++});
  return described;
}

void apply_kron_factors(const at::Tensor& out, const at::Tensor& grad,
                        c10::ArrayRef<KronFactor> factors, bool squared,
                        const at::Tensor& scratch) {
  std::vector<Mode> modes;
  std::vector<at::Tensor> scales;
  for (const KronFactor& factor : factors) {
    if (factor.diagonal()) {
      const at::Tensor scale = factor.along(grad);
      scales.push_back(squared ? empty_state(scale).copy_(scale).mul_(scale) : scale);
      continue;
    }
    modes.push_back({factor.dim, factor.triangle()});
    if (squared) modes.push_back({factor.dim, factor.triangle().t()});
  }
  // With only diagonal factors, the first multiplication is also the copy.
  if (modes.empty() && !scales.empty() && grad.dtype() == out.dtype()) {
    at::Tensor target = out;
    at::mul_out(target, grad, scales.back());
    scales.pop_back();
  } else {
    apply_modes(out, grad, grad.dim() - static_cast<int64_t>(factors.size()), modes, scratch);
  }
  for (const at::Tensor& scale : scales) out.mul_(scale);
}

}  // namespace shardopt::ops
