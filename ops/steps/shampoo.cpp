// Shampoo (Gupta et al. 2018, arXiv:1802.09568), with the averaged factors, bias corrections and
// grafting of Distributed Shampoo (Shi et al. 2023, arXiv:2309.06497).
#include <algorithm>

#include "ops/inverse_root.h"
#include "ops/registration.h"
#include "ops/steps/update.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

void refresh(const Matrix& matrix, double correction, double eps) {
  const at::TensorList factors = matrix.each_dim(0);
  const auto sides = std::ranges::count_if(factors, [](const auto& f) { return f.numel() > 0; });
  for (size_t dim = 0; dim < factors.size(); ++dim) {
    if (factors[dim].numel() == 0) continue;
    matrix.try_refresh(matrix.each_dim(1)[dim], [&] {
      const double root = 2 * static_cast<double>(sides);
      return std::vector{inverse_root(factors[dim].div(correction), root, eps)};
    });
  }
}

// State: exp_avg, exp_avg_sq (empty without grafting); a factor and its root for each dimension.
std::vector<int64_t> shampoo_step_(at::TensorList grads, at::TensorList states,
                                   const c10::List<bool>& refreshes, double beta1, double beta2,
                                   double shampoo_beta, double eps, double matrix_eps,
                                   int64_t start_step) {
  return for_each_matrix(grads, states, {2, 2}, [&](const Matrix& matrix) {
    const at::Tensor& grad = matrix.grad;
    const at::Tensor& exp_avg = matrix.fixed[0];
    const bool grafted = matrix.fixed[1].numel() > 0;
    accumulate_factors(matrix.each_dim(0), grad, shampoo_beta);
    const Adam adam = Adam{beta1, beta2, eps}.corrected(matrix.step);
    if (grafted) {
      adam.run(grad, exp_avg, matrix.fixed[1]);
    } else {
      grad.copy_(exp_avg.lerp_(grad, 1 - beta1)).mul_(adam.scale);
    }
    if (matrix.step < start_step) return;

    if (matrix.step == start_step || refreshes.get(matrix.index)) {
      refresh(matrix, bias_correction(shampoo_beta, matrix.step), matrix_eps);
    }
    const at::Tensor wanted = grafted ? safe_norm(grad) : at::Tensor();
    multiply_each_dim(grad, exp_avg, matrix.each_dim(1), /*transposed=*/false);
    if (grafted) {
      grad.mul_(wanted.div_(nonzero_(safe_norm(grad))));
    } else {
      grad.mul_(adam.scale);
    }
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define_step<shampoo_step_>(
      library,
      "shampoo_step_(Tensor(a!)[] grads, Tensor(b!)[] states, bool[] refreshes, float beta1, "
      "float beta2, float shampoo_beta, float eps, float matrix_eps, int start_step) -> int[]");
}

}  // namespace shardopt::ops::steps
