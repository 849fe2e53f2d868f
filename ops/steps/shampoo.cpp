// Shampoo (Gupta et al. 2018, arXiv:1802.09568), with the averaged factors, bias corrections and
// grafting of Distributed Shampoo (Shi et al. 2023, arXiv:2309.06497).
#include <algorithm>

#include "kernels/precision.h"
#include "ops/inverse_root.h"
#include "ops/steps/gemm_refresh.h"
#include "ops/steps/stack.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

// Roots that were taken of faded factors, as an idle matrix's are, would multiply its next
// gradients by up to 1 / √matrix_eps. Without grafting, that is bounded once the factors have had
// time to fill.
constexpr double kMaxUpdateRms = 1;
constexpr int64_t kStepsToFill = 100;
// Momentum that is stored in bf16 has noise in every direction, about 2⁻¹⁵ of its variance, and the
// roots of singular factors would leave little else. So their diagonals grow by a few times that.
constexpr double kRoundingRidge = 0x1p-13;

void emit_ungrafted(const Stack& stack, const at::Tensor& direction, double beta1, int64_t start) {
  const bool is_preconditioned = !direction.is_same(stack.state("exp_avg"));
  stack.emit(direction, {.gain = kMaxUpdateRms * std::sqrt(stack.entries()),
                         .own = SquaredNorms(direction).view(),
                         .first = {beta1},
                         .clip = true,
                         .clip_after = is_preconditioned ? start + kStepsToFill : Stack::kSteady});
}

void refresh(const Stack& stack, double beta, double eps) {
  const kernels::PrecisionScope exact(kernels::Precision::kFp32);
  const at::TensorList factors = stack.each_dim("factor");
  const auto root = 2 * std::ranges::count_if(factors, [](const auto& f) { return f.numel() > 0; });
  for (size_t dim = 0; dim < factors.size(); ++dim) {
    if (factors[dim].numel() == 0) continue;
    stack.try_refresh(stack.each_dim("root")[dim], [&] {
      const at::Tensor mean =
          empty_state(factors[dim]).copy_(factors[dim]).div_(kernels::Bias{beta}(stack.step));
      if (stack.is_rounded) diagonal_of(mean).mul_(1 + kRoundingRidge);
      return std::vector{stack.batched ? root_by_products(mean, root, eps)
                                       : inverse_root(mean, static_cast<double>(root), eps)};
    });
  }
}

// Without grafting, exp_avg_sq is empty.
StackStep shampoo(const Options& options) {
  const kernels::AdamOptions adam{options["beta1"], options["beta2"], options["eps"], true};
  return [adam, beta = options["shampoo_beta"], eps = options["matrix_eps"],
          start = static_cast<int64_t>(options["steady_from"])](const Stack& stack) {
    const at::Tensor& exp_avg = stack.state("exp_avg");
    const at::Tensor grad = stack.gradient(exp_avg.scalar_type());
    stack.accumulate_factors(as_operand(grad), stack.each_dim("factor"), beta);
    if (stack.step == start || (stack.step > start && stack.refresh_due())) {
      refresh(stack, beta, eps);
    }
    const auto preconditioned = [&] {
      return stack.step < start ? exp_avg
                                : multiply_each_dim(exp_avg, stack.each_dim("root"), false);
    };
    if (stack.state("exp_avg_sq").numel() == 0) {
      stack.momentum(adam.beta1, 1, exp_avg);
      return emit_ungrafted(stack, preconditioned(), adam.beta1, start);
    }
    const auto grafted = [&] {
      at::Tensor direction = empty_state(grad);
      stack.adam(grad, adam, direction);
      return direction;
    };
    if (stack.step < start) return stack.emit(grafted(), {});
    const SquaredNorms wanted(grafted());
    const at::Tensor direction = preconditioned();
    stack.emit(direction, {.like = wanted.view(), .own = SquaredNorms(direction).view()});
  };
}

const bool kRegistered = register_algorithm(
    "shampoo",
    {.state = {"exp_avg", "exp_avg_sq"},
     .by_dim = {"factor", "root"},
     .options = {"beta1", "beta2", "shampoo_beta", "eps", "matrix_eps", "steady_from"},
     .refreshed = {"root"}},
    shampoo);

}  // namespace
}  // namespace shardopt::ops::steps
