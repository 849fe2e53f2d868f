// SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors. As in the
// authors' code, both moments are kept in that basis, and the first gradient only starts it.
#include <ATen/ops/gather.h>
#include <ATen/ops/index_select.h>

#include <cmath>

#include "kernels/backend.h"
#include "ops/eigenbasis.h"
#include "ops/steps/gemm_refresh.h"
#include "ops/steps/stack.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

using kernels::matrices;

// `x`, taken along `dim` from one basis to another, by the cheaper order of the two products.
at::Tensor rebased(const at::Tensor& x, int64_t dim, const at::Tensor& from, const at::Tensor& to) {
  at::Tensor out = empty_state(x);
  if (from.numel() < x.numel()) {
    const at::Tensor change = empty_state(from);
    kernels::multiply(matrices(change), matrices(to).t(), matrices(from));
    kernels::multiply({out, 1, dim}, matrices(change), {x, 1, dim});
  } else {
    const at::Tensor plain = empty_state(x);
    kernels::multiply({plain, 1, dim}, matrices(from), {x, 1, dim});
    kernels::multiply({out, 1, dim}, matrices(to).t(), {plain, 1, dim});
  }
  return out;
}

at::Tensor reordered(const at::Tensor& x, int64_t dim, const at::Tensor& order) {
  at::Tensor out = empty_state(x);
  if (x.size(0) == 1) return at::index_select_out(out, x, dim, order[0]);  // much the quicker
  at::DimVector shape(x.dim(), 1);
  shape[0] = x.size(0);
  shape[dim] = x.size(dim);
  return at::gather_out(out, x, dim, order.view(shape).expand_as(x));
}

void refresh(const Stack& stack) {
  const kernels::PrecisionScope exact(kernels::Precision::kFp32);
  for (int64_t dim = 0; dim < stack.dims(); ++dim) {
    const at::Tensor& factor = stack.each_dim(0)[dim];
    const at::Tensor& basis = stack.each_dim(1)[dim];
    if (basis.numel() == 0) continue;
    if (stack.step == 1) {
      stack.try_refresh(basis, [&] { return std::vector{std::get<0>(eigenbasis(factor, {}))}; });
      continue;
    }
    stack.try_refresh({basis, stack.fixed[0], stack.fixed[1]}, [&] {
      const auto [next, order] =
          stack.batched ? basis_by_products(factor, basis) : eigenbasis(factor, basis);
      return std::vector{next, rebased(stack.fixed[0], dim + 1, basis, next),
                         reordered(stack.fixed[1], dim + 1, order)};
    });
  }
}

// State: exp_avg, exp_avg_sq; a factor and a basis for each dimension.
StackStep soap(const Options& options) {
  const kernels::AdamOptions adam{options["beta1"], options["beta2"], options["eps"], false};
  Scale corrected;
  if (options.flag("correct_bias")) {
    corrected = {.first = {adam.beta1, 1}, .second = {adam.beta2, 1}};
  }
  const auto update = [=, normalise = options.flag("normalize_grads")](const Stack& stack) {
    const at::TensorList bases = stack.each_dim(1);
    at::Tensor direction = stack.adam(multiply_each_dim(stack.grad, bases, true), adam);
    direction = multiply_each_dim(std::move(direction), bases, false);
    if (!normalise) return stack.emit(direction, corrected);
    const SquaredNorms norms(direction);
    Scale scale = corrected;
    scale.gain = std::sqrt(stack.entries());
    scale.own = norms.view();
    stack.emit(direction, scale);
  };
  return [=, shampoo_beta = options["shampoo_beta"]](const Stack& stack) {
    stack.accumulate_factors(stack.each_dim(0), shampoo_beta);
    if (stack.step > 1) update(stack);
    if (stack.step == 1 || stack.refresh_due()) refresh(stack);
  };
}

const bool kRegistered = register_algorithm("soap", {2, 2, soap});

}  // namespace
}  // namespace shardopt::ops::steps
