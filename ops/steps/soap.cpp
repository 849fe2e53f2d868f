// SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors. As in the
// authors' code, both moments are kept in that basis, and the first gradient only starts it.
#include <cmath>

#include "kernels/backend.h"
#include "ops/eigenbasis.h"
#include "ops/steps/gemm_refresh.h"
#include "ops/steps/kl_factors.h"
#include "ops/steps/stack.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

using kernels::matrices;
using kernels::PrecisionScope;

// How much of the moments may be rounding noise. Each refresh rounds the first about eight times,
// and it remembers some twenty steps: 32 of TF32's roundings, or a step's four to bf16. In fp32 the
// roundings of the sums count too.
constexpr float kCoarseNoise = 0x1p-6F;
constexpr float kFp32Noise = 0x1p-16F;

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
  kernels::backend_for(x).reorder(out, x, dim, order);
  return out;
}

// Adam's first moment never exceeds the root of its second by much, until a refresh turns the one
// and only reorders the other. A gradient of low rank leaves rounding noise in some entries of both
// and nothing in others, so the turned noise would be divided by almost zero. This raises the
// second moment to cover the first, but only as far as noise can explain it.
void cover_noise(const Stack& stack, const kernels::AdamOptions& adam, float noise) {
  const double first = kernels::Bias{adam.beta1, 1}(stack.step);
  const double second = kernels::Bias{adam.beta2, 1}(stack.step);
  const at::Tensor means = stack.state("exp_avg_sq").flatten(1).mean(1);
  const kernels::CoverPass pass{rows_of<const float>(stack.state("exp_avg"), stack.entries()),
                                rows_of<float>(stack.state("exp_avg_sq"), stack.entries()),
                                {rows_of<const float>(means, 1)},
                                static_cast<float>(second / (first * first)),
                                noise * noise};
  kernels::run_pass(means, pass, stack.members(), stack.entries());
}

void refresh(const Stack& stack, const kernels::AdamOptions& adam) {
  const bool is_coarse = PrecisionScope::is_coarse();
  const PrecisionScope careful(PrecisionScope::careful());
  for (int64_t dim = 0; dim < stack.dims(); ++dim) {
    const at::Tensor& factor = stack.each_dim("factor")[dim];
    const at::Tensor& basis = stack.each_dim("basis")[dim];
    if (basis.numel() == 0) continue;
    const auto next_basis = [&] {
      const PrecisionScope exact(kernels::Precision::kFp32);
      if (stack.step == 1) return eigenbasis(factor, {});
      if (!stack.batched) return eigenbasis(factor, basis);
      return basis_by_products(factor, basis, /*on_tensor_cores=*/is_coarse);
    };
    if (stack.step == 1) {
      stack.try_refresh(basis, [&] { return std::vector{std::get<0>(next_basis())}; });
      continue;
    }
    stack.try_refresh({basis, stack.state("exp_avg"), stack.state("exp_avg_sq")}, [&] {
      const auto [next, order] = next_basis();
      return std::vector{next, rebased(stack.state("exp_avg"), dim + 1, basis, next),
                         reordered(stack.state("exp_avg_sq"), dim + 1, order)};
    });
  }
  if (stack.step > 1 && stack.state("exp_avg").scalar_type() == at::kFloat) {
    cover_noise(stack, adam, is_coarse || stack.is_rounded ? kCoarseNoise : kFp32Noise);
  }
}

using Bases = c10::SmallVector<at::Tensor, 4>;

Bases bases_of(const Stack& stack) {
  Bases bases;
  for (const at::Tensor& basis : stack.each_dim("basis")) bases.push_back(as_operand(basis));
  return bases;
}

// Adam's direction for the gradient in the bases, turned back.
at::Tensor rotated_adam(const Stack& stack, const at::Tensor& grad,
                        const kernels::AdamOptions& adam) {
  const Bases bases = bases_of(stack);
  at::Tensor rotated = multiply_each_dim(grad, bases, true);
  at::Tensor direction = rotated.is_same(grad) ? empty_operand(grad) : rotated;
  stack.adam(rotated, adam, direction);
  rotated.reset();
  return multiply_each_dim(std::move(direction), bases, false);
}

// The same, with the factors moved by KL-Shampoo's rule, which shares the rotation.
at::Tensor rotated_adam_with_kl(const Stack& stack, const at::Tensor& grad,
                                const kernels::AdamOptions& adam, double shampoo_beta) {
  const Bases bases = bases_of(stack);
  at::Tensor rotated = rotate_and_accumulate_kl(stack, grad, bases, shampoo_beta, adam.eps);
  stack.adam(rotated, adam, rotated);
  return multiply_each_dim(std::move(rotated), bases, false);
}

template <bool kKl>
StackStep soap(const Options& options) {
  const kernels::AdamOptions adam{options["beta1"], options["beta2"], options["eps"], false};
  Scale corrected;
  if (options.flag("correct_bias")) {
    corrected = {.first = {adam.beta1, 1}, .second = {adam.beta2, 1}};
  }
  const auto update = [=, normalise = options.flag("normalize_grads"),
                       shampoo_beta = options["shampoo_beta"]](const Stack& stack) {
    const at::Tensor grad = stack.gradient(operand_dtype(stack.state("exp_avg")));
    const bool whitens = kKl && stack.step > 1 && has_eigenvalues(stack);
    if (!whitens) stack.accumulate_factors(grad, stack.each_dim("factor"), shampoo_beta);
    if (stack.step == 1) return;
    const at::Tensor direction = whitens ? rotated_adam_with_kl(stack, grad, adam, shampoo_beta)
                                         : rotated_adam(stack, grad, adam);
    if (!normalise) return stack.emit(direction, corrected);
    const SquaredNorms norms(direction);
    Scale scale = corrected;
    scale.gain = std::sqrt(stack.entries());
    scale.own = norms.view();
    stack.emit(direction, scale);
  };
  return [=](const Stack& stack) {
    update(stack);
    if (stack.step > 1 && !stack.refresh_due()) return;
    refresh(stack, adam);
    if (kKl) estimate_eigenvalues(stack);
  };
}

const bool kRegistered = register_algorithm(
    "soap",
    {.state = {"exp_avg", "exp_avg_sq"},
     .by_dim = {"factor", "basis"},
     .options = {"beta1", "beta2", "shampoo_beta", "eps", "correct_bias", "normalize_grads"},
     .refreshed = {"basis"}},
    soap<false>);

const bool kRegisteredKl = register_algorithm(
    "kl_soap",
    {.state = {"exp_avg", "exp_avg_sq"},
     .by_dim = {"factor", "basis", "eigenvalues"},
     .options = {"beta1", "beta2", "shampoo_beta", "eps", "correct_bias", "normalize_grads"},
     .refreshed = {"basis"}},
    soap<true>);

}  // namespace
}  // namespace shardopt::ops::steps
