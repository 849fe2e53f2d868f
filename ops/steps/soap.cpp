// SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors. As in the
// authors' code, both moments are kept in that basis, and the first gradient only starts it.
#include <cmath>

#include "ops/eigenbasis.h"
#include "ops/registration.h"
#include "ops/steps/update.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

void refresh(const Matrix& matrix, const at::Tensor& spare) {
  const at::Tensor& exp_avg = matrix.fixed[0];
  const at::Tensor& exp_avg_sq = matrix.fixed[1];
  const at::TensorList factors = matrix.each_dim(0);
  const at::TensorList bases = matrix.each_dim(1);
  multiply_each_dim(spare, exp_avg, bases, /*transposed=*/false);
  for (int64_t dim = 0; dim < exp_avg.dim(); ++dim) {
    if (bases[dim].numel() == 0) continue;
    at::Tensor order;
    const auto next_basis = [&] {
      std::vector<at::Tensor> basis(1);
      std::tie(basis[0], order) = eigenbasis(factors[dim], bases[dim]);
      return basis;
    };
    if (matrix.try_refresh(bases[dim], next_basis)) {
      exp_avg_sq.copy_(exp_avg_sq.index_select(dim, order));
    }
  }
  multiply_each_dim(exp_avg, spare, bases, /*transposed=*/true);
}

// State: exp_avg, exp_avg_sq; a factor and a basis for each dimension.
std::vector<int64_t> soap_step_(at::TensorList grads, at::TensorList states,
                                const c10::List<bool>& refreshes, double beta1, double beta2,
                                double shampoo_beta, double eps, bool correct_bias,
                                bool normalize_grads) {
  return for_each_matrix(grads, states, {2, 2}, [&](const Matrix& matrix) {
    const at::Tensor& grad = matrix.grad;
    const at::TensorList factors = matrix.each_dim(0);
    const at::TensorList bases = matrix.each_dim(1);
    accumulate_factors(factors, grad, shampoo_beta);
    if (matrix.step == 1) {
      for (int64_t dim = 0; dim < grad.dim(); ++dim) {
        if (bases[dim].numel() == 0) continue;
        matrix.try_refresh(bases[dim],
                           [&] { return std::vector{std::get<0>(eigenbasis(factors[dim], {}))}; });
      }
      cancel(grad);
      return;
    }

    Adam adam{beta1, beta2, eps};
    if (correct_bias) {
      adam.scale = std::sqrt(bias_correction(beta2, matrix.step - 1)) /
                   bias_correction(beta1, matrix.step - 1);
    }
    const at::Tensor rotated = empty_state(grad);
    multiply_each_dim(rotated, grad, bases, /*transposed=*/true);
    adam.run(rotated, matrix.fixed[0], matrix.fixed[1]);
    multiply_each_dim(grad, rotated, bases, /*transposed=*/false);
    if (normalize_grads) {
      grad.div_(nonzero_(safe_norm(grad).div_(adam.scale * std::sqrt(grad.numel()))));
    }
    if (refreshes.get(matrix.index)) refresh(matrix, rotated);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define_step<soap_step_>(library,
                          "soap_step_(Tensor(a!)[] grads, Tensor(b!)[] states, bool[] refreshes, "
                          "float beta1, float beta2, float shampoo_beta, float eps, "
                          "bool correct_bias, bool normalize_grads) -> int[]");
}

}  // namespace shardopt::ops::steps
