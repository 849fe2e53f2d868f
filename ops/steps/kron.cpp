// PSGD Kron (Li 2018, arXiv:1512.04202), with the momentum and update clipping of kron-torch.
#include <ATen/Context.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>

#include "ops/kron_factors.h"
#include "ops/kron_update.h"
#include "ops/registration.h"
#include "ops/steps/update.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

constexpr double kMaxUpdateRms = 1.1;

// Gives the factors one scale. Their product stays, but none can drift out of range.
void balance(at::TensorList factors) {
  std::vector<at::Tensor> peaks;
  for (const at::Tensor& factor : factors) peaks.push_back(factor.amax().maximum(-factor.amin()));
  const at::Tensor mean = at::stack(peaks).log_().mean().exp_();
  for (size_t i = 0; i < factors.size(); ++i) factors[i].mul_(mean.div(peaks[i]));
}

std::vector<at::Tensor> fitted(at::TensorList old, const at::Tensor& target, int64_t seed,
                               double lr) {
  std::vector<at::Tensor> factors;
  for (const at::Tensor& factor : old) factors.push_back(factor.clone());
  at::Generator generator = at::globalContext().defaultGenerator(target.device()).clone();
  generator.set_current_seed(seed);
  const at::Tensor probe = empty_state(target).normal_(0, 1, generator);
  // A little of the probe keeps the factors bounded where the gradient has no variance.
  const at::Tensor damping =
      target.abs().mean().mul_(std::sqrt(std::numeric_limits<float>::epsilon()));
  kron_update_number_(factors, target.addcmul(probe, damping), probe, lr);
  balance(factors);
  return factors;
}

// State: exp_avg; a triangular or diagonal factor for each dimension.
std::vector<int64_t> kron_step_(at::TensorList grads, at::TensorList states,
                                const c10::List<bool>& refreshes, at::IntArrayRef seeds,
                                double beta, double precond_lr, bool fit_momentum) {
  return for_each_matrix(grads, states, {1, 1}, [&](const Matrix& matrix) {
    const at::Tensor& grad = matrix.grad;
    const at::Tensor momentum =
        matrix.fixed[0].lerp_(grad, 1 - beta).div(bias_correction(beta, matrix.step));
    const at::Tensor& target = fit_momentum ? momentum : grad;
    // Fitted to zeros, the factors would grow without end.
    if (refreshes.get(matrix.index) && squared_norm(target).item<double>() > 0) {
      matrix.try_refresh(matrix.by_dim, [&] {
        return fitted(matrix.by_dim, target, seeds.at(matrix.index), precond_lr);
      });
    }
    apply_kron_factors(grad, momentum, kron_factors(matrix.by_dim, 0), /*squared=*/true);
    grad.div_(safe_norm(grad).div_(kMaxUpdateRms * std::sqrt(grad.numel())).clamp_min_(1));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define_step<kron_step_>(library,
                          "kron_step_(Tensor(a!)[] grads, Tensor(b!)[] states, bool[] refreshes, "
                          "int[] seeds, float beta, float precond_lr, bool fit_momentum) -> int[]");
}

}  // namespace shardopt::ops::steps
