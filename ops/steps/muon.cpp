// Muon (Jordan et al. 2024): momentum, orthogonalised.
#include <cmath>

#include "ops/newton_schulz.h"
#include "ops/steps/stack.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

// State: the momentum buffer.
StackStep muon(const Options& options) {
  return [beta = options["momentum"], nesterov = options.flag("nesterov"),
          match_rms = options.flag("match_rms_adamw"),
          steps = static_cast<int64_t>(options["ns_steps"])](const Stack& stack) {
    const at::Tensor x = empty_state(stack.grad);
    stack.momentum(beta, nesterov ? beta : 1, x);
    x.mul_(per_member(stack.evaluate({.own = SquaredNorms(x).view()}), x));

    const auto rows = static_cast<double>(x.size(1));
    const auto cols = static_cast<double>(x.size(2));
    // The first is from Liu et al. 2025, arXiv:2502.16982.
    const double gain =
        match_rms ? 0.2 * std::sqrt(std::max(rows, cols)) : std::sqrt(std::max(1.0, rows / cols));
    stack.emit(iterate_newton_schulz(x, steps, /*normalise=*/false), {.gain = gain});
  };
}

const bool kRegistered = register_algorithm("muon", {1, 0, muon});

}  // namespace
}  // namespace shardopt::ops::steps
