// PSGD Kron (Li 2018, arXiv:1512.04202), with the momentum and update clipping of kron-torch.
#include <ATen/Context.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <limits>

#include "kernels/precision.h"
#include "ops/kron_factors.h"
#include "ops/kron_update.h"
#include "ops/steps/stack.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

constexpr double kMaxUpdateRms = 1.1;
// Momentum that has decayed to this, with no gradient to feed it, is no longer worth fitting.
constexpr double kFaded = 0x1p-40;
// The factors start at any scale, and the default schedule gives them this long to find theirs.
constexpr int64_t kWarmUpSteps = 500;
// Before it is clipped, an update's RMS is near 1. Outside these it takes tens of refreshes to get
// back. Factors that start again aim a little high, which the clipping makes harmless.
constexpr double kLeastFitRms = 1.0 / 256;
constexpr double kMostFitRms = 16;
constexpr double kRestartRms = 4;

// Gives the factors one scale. Their product stays, but none can drift out of range.
void balance(at::TensorList factors) {
  std::vector<at::Tensor> peaks;
  for (const at::Tensor& factor : factors) {
    const at::Tensor flat = factor.flatten(1);
    peaks.push_back(flat.amax(1).maximum(flat.amin(1).neg_()));
  }
  const at::Tensor mean = at::stack(peaks).log_().mean(0).exp_();
  for (size_t i = 0; i < factors.size(); ++i) {
    factors[i].mul_(per_member(mean.div(peaks[i]), factors[i]));
  }
}

at::Tensor draw_probe(const Stack& stack) {
  at::Tensor probe = empty_state(stack.state("exp_avg"));
  at::Generator generator = at::globalContext().defaultGenerator(probe.device()).clone();
  for (int64_t member = 0; member < probe.size(0); ++member) {
    generator.set_current_seed(stack.seeds[member]);
    probe[member].normal_(0, 1, generator);
  }
  return probe;
}

// The factors, moved toward whitening `target` / `divisor`.
std::vector<at::Tensor> fitted(const Stack& stack, const at::Tensor& target, double divisor,
                               double lr) {
  const kernels::PrecisionScope careful(kernels::PrecisionScope::careful());
  const at::Tensor probe = draw_probe(stack);
  at::Tensor damped = empty_state(target);
  const at::Tensor typical = per_member(at::abs_out(damped, target).flatten(1).mean(1), target);
  // A little of the probe keeps the factors bounded where the gradient has no variance.
  const double damping = std::sqrt(std::numeric_limits<float>::epsilon());
  at::addcmul_out(damped, target, probe, typical, damping).div_(divisor);

  std::vector<at::Tensor> factors;
  for (const at::Tensor& old : stack.each_dim("factor"))
    factors.push_back(empty_state(old).copy_(old));
  kron_update_number_(factors, damped, probe, lr);
  balance(factors);
  // Fitted to zeros, or to what is left of an idle matrix's momentum, they would grow without end.
  if (const at::Tensor faded = typical.lt(kFaded); faded.any().item<bool>()) {
    const at::Tensor unfed = SquaredNorms(stack.grads, stack.members()).totals().eq(0);
    const at::Tensor idle = per_member(unfed, faded).logical_and(faded).logical_or_(typical.eq(0));
    for (size_t i = 0; i < factors.size(); ++i) {
      factors[i] = at::where(per_member(idle, factors[i]), stack.each_dim("factor")[i], factors[i]);
    }
  }
  return factors;
}

at::Tensor preconditioned(const at::Tensor& x, at::TensorList state) {
  std::vector<KronFactor> factors = kron_factors(state, 1);
  for (KronFactor& factor : factors) {
    factor.zero_filled = true;
    if (!factor.diagonal()) factor.tensor = as_operand(factor.tensor);
  }
  at::Tensor out = empty_operand(x);
  apply_kron_factors(out, x, factors, /*squared=*/true);
  return out;
}

// Makes one member's preconditioner `gain` · I.
void restart(at::TensorList factors, int64_t member, double gain) {
  const double root = std::pow(gain, 0.5 / static_cast<double>(factors.size()));
  for (const at::Tensor& factor : factors) {
    const at::Tensor own = factor[member].zero_();
    (own.dim() == 2 ? diagonal_of(own) : own).fill_(root);
  }
}

// A refresh moves a factor by a tenth at most, and late in a run refreshes are rare. So where the
// gradients have changed a great deal, as when an idle matrix or its idle rows wake up,
// the factors start again at the scale that suits them now. Returns whether any did.
bool restart_misfits(const Stack& stack, const SquaredNorms& direction_norms, double beta) {
  const at::Tensor& exp_avg = stack.state("exp_avg");
  const at::Tensor sizes = at::stack({SquaredNorms(stack.grads, stack.members()).totals(),
                                      SquaredNorms(exp_avg).totals(), direction_norms.totals()})
                               .cpu()
                               .div_(stack.entries())
                               .sqrt_();
  const auto rms = sizes.accessor<double, 2>();
  const double most_gain = exp_avg.scalar_type() == at::kDouble ? 0x1p900 : 0x1p100;
  bool any = false;
  for (int64_t member = 0; member < stack.members(); ++member) {
    const double grad = rms[0][member];
    const double momentum = rms[1][member];
    const double update = rms[2][member];
    if (grad == 0 || momentum == 0 || !std::isfinite(update)) continue;
    // What the momentum and the update will come to, if such gradients go on.
    const double next_momentum = grad * std::sqrt((1 - beta) / (1 + beta));
    const double next_update = update / momentum * next_momentum;
    // One spike is no reason, and then the momentum holds little but this gradient.
    const bool lasts = momentum > 1.01 * (1 - beta) * grad * std::sqrt(1 + (beta * beta / 2));
    const bool too_large = lasts && std::min(update, next_update) > kMostFitRms;
    const bool too_small = std::max(update, next_update) < kLeastFitRms;
    if (!too_large && !too_small) continue;
    restart(stack.each_dim("factor"), member, std::min(kRestartRms / next_momentum, most_gain));
    any = true;
  }
  return any;
}

// Each factor is triangular or diagonal.
StackStep kron(const Options& options) {
  return [bias = kernels::Bias{options["b1"]}, lr = options["precond_lr"],
          fit_momentum = options.flag("momentum_into_precond_update")](const Stack& stack) {
    const at::Tensor& exp_avg = stack.state("exp_avg");
    stack.momentum(bias.beta, 1, exp_avg);
    if (stack.refresh_due()) {
      stack.try_refresh(stack.each_dim("factor"), [&] {
        return fit_momentum ? fitted(stack, exp_avg, bias(stack.step), lr)
                            : fitted(stack, stack.gradient(exp_avg.scalar_type()), 1, lr);
      });
    }
    at::Tensor direction = preconditioned(exp_avg, stack.each_dim("factor"));
    SquaredNorms norms(direction);
    const bool is_warm = stack.refresh_due() && stack.step > kWarmUpSteps;
    if (is_warm && restart_misfits(stack, norms, bias.beta)) {
      direction = preconditioned(exp_avg, stack.each_dim("factor"));
      norms = SquaredNorms(direction);
    }
    stack.emit(direction, {.gain = kMaxUpdateRms * std::sqrt(stack.entries()),
                           .own = norms.view(),
                           .first = bias,
                           .clip = true});
  };
}

const bool kRegistered =
    register_algorithm("kron",
                       {.state = {"exp_avg"},
                        .by_dim = {"factor"},
                        .options = {"b1", "precond_lr", "momentum_into_precond_update"},
                        .refreshed = {"factor"}},
                       kron);

}  // namespace
}  // namespace shardopt::ops::steps
