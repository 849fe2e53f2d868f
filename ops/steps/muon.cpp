// Muon (Jordan et al. 2024): momentum, orthogonalised.
#include "ops/newton_schulz.h"
#include "ops/registration.h"
#include "ops/steps/update.h"

namespace shardopt::ops::steps {
namespace {

// State: the momentum buffer.
std::vector<int64_t> muon_step_(at::TensorList grads, at::TensorList states,
                                at::ArrayRef<double> scales, double momentum, bool nesterov,
                                int64_t ns_steps) {
  return for_each_matrix(grads, states, {1, 0}, [&](const Matrix& matrix) {
    const at::Tensor& grad = matrix.grad;
    const at::Tensor& buffer = matrix.fixed[0].lerp_(grad, 1 - momentum);
    const at::Tensor& direction = nesterov ? grad.lerp_(buffer, momentum) : buffer;
    grad.copy_(newton_schulz(direction, ns_steps)).mul_(scales.at(matrix.index));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define_step<muon_step_>(library,
                          "muon_step_(Tensor(a!)[] grads, Tensor(b!)[] states, float[] scales, "
                          "float momentum, bool nesterov, int ns_steps) -> int[]");
}

}  // namespace shardopt::ops::steps
