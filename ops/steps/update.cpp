#include "ops/steps/update.h"

#include <ATen/Dispatch.h>

#include <cmath>
#include <limits>

#include "ops/gram_ema.h"
#include "ops/groups.h"
#include "ops/modes.h"
#include "ops/registration.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

// Up to this size, threads do better across matrices than inside one.
constexpr int64_t kSmallElements = int64_t{1} << 16;

void check_alike(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(
      a.is_contiguous() && b.is_contiguous() && a.numel() == b.numel() && a.device() == b.device(),
      "shardopt: a step got ", a.sizes(), " on ", a.device(), " beside ", b.sizes(), " on ",
      b.device(), "; they must be contiguous and alike");
}

kernels::GlobalIndex locate(at::IntArrayRef sizes, at::IntArrayRef start, at::IntArrayRef whole) {
  kernels::GlobalIndex index{.first = 0, .dims = 1, .sizes = {1}, .strides = {1}};
  int64_t stride = c10::multiply_integers(whole);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    stride /= whole.at(dim);
    index.first += start.at(dim) * stride;
    const int last = index.dims - 1;
    if (index.sizes[last] == 1 || index.strides[last] == sizes[dim] * stride) {
      index.sizes[last] *= sizes[dim];
      index.strides[last] = stride;
    } else {
      TORCH_CHECK(index.dims < kernels::GlobalIndex::kMaxDims, "shardopt: too many dimensions");
      index.sizes[index.dims] = sizes[dim];
      index.strides[index.dims++] = stride;
    }
  }
  return index;
}

// weight ← (1 − lr · decay) · weight − lr · update, for the piece at `start` of a parameter of
// shape `whole`. The rounding of bf16 depends on `seed` and on the place in the whole.
void apply_update_(const at::Tensor& weight, const at::Tensor& update, double lr, double decay,
                   int64_t seed, at::IntArrayRef start, at::IntArrayRef whole) {
  if (weight.numel() == 0) return;
  const KernelScope scope(weight);
  const bool rounded = weight.scalar_type() == at::kBFloat16;
  const at::Tensor values = (rounded ? weight : weight.to(state_dtype(weight))).contiguous();
  const at::Tensor steps = update.to(weight.device()).contiguous();
  check_alike(values, steps);
  const auto run = [&](const kernels::UpdatePass& pass) {
    kernels::backend_for(values).run_pass(pass, values.numel());
  };
  AT_DISPATCH_FLOATING_TYPES(steps.scalar_type(), "shardopt_apply_update", [&] {
    const auto keep = static_cast<scalar_t>(1 - (lr * decay));
    if (rounded) {
      run(kernels::RoundedStepPass{static_cast<uint16_t*>(values.mutable_data_ptr()),
                                   steps.const_data_ptr<float>(), static_cast<float>(keep),
                                   static_cast<float>(lr), static_cast<uint64_t>(seed),
                                   locate(weight.sizes(), start, whole)});
    } else {
      run(kernels::StepPass<scalar_t>{values.mutable_data_ptr<scalar_t>(),
                                      steps.const_data_ptr<scalar_t>(), keep,
                                      static_cast<scalar_t>(lr)});
    }
  });
  weight.copy_(values);
}

// Returns the update of one piece of a parameter, NaN where the gradient is not finite. Those
// entries are added to the count `skipped`.
at::Tensor adam_step_(const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
                      const at::Tensor& skipped, const at::Tensor& grad, int64_t step, double beta1,
                      double beta2, double eps) {
  const KernelScope scope(grad);
  at::Tensor update = empty_state(exp_avg).copy_(grad);
  Adam{beta1, beta2, eps}.corrected(step).run(update, exp_avg, exp_avg_sq);
  // On a CPU, a cheap look comes first. On a GPU that look would be a wait.
  if (!update.is_cpu() || std::isnan(update.sum().item<double>())) {
    skipped.add_(update.isnan().count_nonzero());
  }
  return update;
}

}  // namespace

std::vector<int64_t> for_each_matrix(at::TensorList grads, at::TensorList states, StateShape shape,
                                     c10::function_ref<void(const Matrix&)> step) {
  std::vector<at::TensorList> own;
  std::vector<size_t> small;
  for (const at::Tensor& grad : grads) {
    const size_t count = 1 + shape.fixed + (shape.per_dim * grad.dim());
    if (grad.numel() <= kSmallElements) small.push_back(own.size());
    own.push_back(states.slice(0, count));
    states = states.slice(count);
  }
  std::vector<uint8_t> usable(grads.size());
  const auto run = [&](size_t i) {
    const KernelScope scope(grads[i]);
    // If the squares add up to a finite number, so does every entry of every factor.
    usable[i] = static_cast<uint8_t>(std::isfinite(squared_norm(grads[i]).item<double>()));
    TORCH_CHECK(own[i][0].is_cpu() && own[i][0].numel() == 3, "shardopt: a step got bad counts");
    auto* counts = own[i][0].mutable_data_ptr<int64_t>();
    if (usable[i] == 0) {
      ++counts[1];
      cancel(grads[i]);
      return;
    }
    step({i, grads[i], own[i].slice(1, shape.fixed), own[i].slice(1 + shape.fixed), ++counts[0],
          &counts[2]});
  };
  if (!small.empty()) {
    kernels::backend_for(grads[0]).for_each_small(static_cast<int64_t>(small.size()),
                                                  [&](int64_t k) { run(small[k]); });
  }
  std::vector<int64_t> skipped;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].numel() > kSmallElements) run(i);
    if (usable[i] == 0) skipped.push_back(static_cast<int64_t>(i));
  }
  return skipped;
}

bool Matrix::try_refresh(at::TensorList targets,
                         c10::function_ref<std::vector<at::Tensor>()> refresh) const {
  const auto is_finite = [](const at::Tensor& x) { return std::isfinite(x.sum().item<double>()); };
  try {
    const std::vector<at::Tensor> fresh = refresh();
    if (std::ranges::all_of(fresh, is_finite)) {
      for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(fresh[i]);
      return true;
    }
  } catch (const c10::LinAlgError&) {  // NOLINT(bugprone-empty-catch): counted below
  }
  ++*failed_refreshes;
  return false;
}

void cancel(const at::Tensor& update) {
  update.fill_(std::numeric_limits<double>::quiet_NaN());
}

double bias_correction(double beta, int64_t step) {
  return 1 - std::pow(beta, step);
}

Adam Adam::corrected(int64_t step) const {
  return {beta1, beta2, eps, 1 / bias_correction(beta1, step),
          1 / std::sqrt(bias_correction(beta2, step))};
}

void Adam::run(const at::Tensor& grad, const at::Tensor& exp_avg,
               const at::Tensor& exp_avg_sq) const {
  check_alike(grad, exp_avg);
  check_alike(grad, exp_avg_sq);
  AT_DISPATCH_FLOATING_TYPES(grad.scalar_type(), "shardopt_adam", [&] {
    const auto number = [](double value) { return static_cast<scalar_t>(value); };
    const kernels::AdamPass<scalar_t> pass{grad.mutable_data_ptr<scalar_t>(),
                                           exp_avg.mutable_data_ptr<scalar_t>(),
                                           exp_avg_sq.mutable_data_ptr<scalar_t>(),
                                           number(1 - beta1),
                                           number(1 - beta2),
                                           number(scale),
                                           number(root_scale),
                                           number(eps)};
    kernels::backend_for(grad).run_pass(pass, grad.numel());
  });
}

at::Tensor squared_norm(const at::Tensor& x) {
  return kernels::backend_for(x).squared_row_norms({x, 0, 0}).sum();
}

at::Tensor safe_norm(const at::Tensor& x) {
  const at::Tensor squared = squared_norm(x);
  if (!std::isinf(squared.item<double>())) return squared.sqrt();
  const at::Tensor peak = x.abs().max();
  return squared_norm(x.div(peak)).sqrt_().mul_(peak);
}

void multiply_each_dim(const at::Tensor& out, const at::Tensor& x, at::TensorList matrices,
                       bool transposed) {
  std::vector<Mode> modes;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (matrices[dim].numel() == 0) continue;
    const kernels::Unfolding matrix = kernels::matrices(matrices[dim]);
    modes.push_back({dim, transposed ? matrix.t() : matrix});
  }
  apply_modes(out, x, 0, modes);
}

void accumulate_factors(at::TensorList factors, const at::Tensor& grad, double beta) {
  for (int64_t dim = 0; dim < grad.dim(); ++dim) {
    if (factors[dim].numel() > 0) gram_ema_number_(factors[dim], grad, dim, 1 - beta);
  }
}

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define_step<apply_update_>(library,
                             "apply_update_(Tensor(a!) weight, Tensor update, float lr, "
                             "float decay, int seed, int[] start, int[] whole) -> ()");
  define_step<adam_step_>(
      library,
      "adam_step_(Tensor(a!) exp_avg, Tensor(b!) exp_avg_sq, Tensor(c!) skipped, "
      "Tensor grad, "
      "int step, float beta1, float beta2, float eps) -> Tensor");
}

}  // namespace shardopt::ops::steps
