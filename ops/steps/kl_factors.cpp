// While a basis stands, its λ moves toward the squared norms of the whitened, rotated gradient's
// rows. That is exact, and saves a product of each factor and its basis in every step.
#include "ops/steps/kl_factors.h"

#include <ATen/ops/clamp_min.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <utility>

#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

using kernels::matrices;
using kernels::PrecisionScope;

// A dimension that has a factor.
struct Side {
  int64_t dim;  // of a stacked tensor
  at::Tensor factor, basis, eigenvalues;
  at::Tensor scales;  // 1 / √λ, shaped to broadcast
};

using Sides = c10::SmallVector<Side, 4>;

// Shortest first.
Sides sides_of(const Stack& stack, at::TensorList bases, double eps) {
  Sides sides;
  for (int64_t dim = 0; dim < stack.dims(); ++dim) {
    const at::Tensor& eigenvalues = stack.each_dim("eigenvalues")[dim];
    if (eigenvalues.numel() == 0) continue;
    at::Tensor scales = empty_state(eigenvalues);
    at::clamp_min_out(scales, eigenvalues, eps).rsqrt_();
    at::DimVector shape(stack.dims() + 1, 1);
    shape[0] = stack.members();
    shape[dim + 1] = eigenvalues.size(1);
    sides.push_back(
        {dim + 1, stack.each_dim("factor")[dim], bases[dim], eigenvalues, scales.view(shape)});
  }
  std::ranges::sort(sides, {},
                    [](const Side& side) { return std::pair(side.basis.numel(), side.dim); });
  return sides;
}

at::Tensor along(const at::Tensor& x, const Side& side, bool into_basis) {
  const kernels::Unfolding basis = matrices(side.basis);
  at::Tensor product = empty_operand(x);
  kernels::multiply({product, 1, side.dim}, into_basis ? basis.t() : basis, {x, 1, side.dim});
  return product;
}

// out ← x, scaled along every side but one. `out` may be `x`.
void whiten(at::Tensor out, const at::Tensor& x, const Sides& sides, const Side& but) {
  const at::Tensor* source = &x;
  for (const Side& side : sides) {
    if (&side == &but) continue;
    at::mul_out(out, *source, side.scales);
    source = &out;
  }
}

// One over the product of the other sides' lengths.
double share_of(const Sides& sides, const Side& own) {
  double count = 1;
  for (const Side& side : sides) count *= &side == &own ? 1 : side.basis.size(1);
  return 1 / count;
}

void accumulate_factor(const Stack& stack, const Side& side, const at::Tensor& whitened,
                       double share, double beta) {
  const kernels::Unfolding rows{whitened, 1, side.dim};
  kernels::multiply(matrices(side.factor, kernels::Structure::kSymmetric), rows, rows.t(),
                    {.alpha = (1 - beta) * share, .beta = beta, .gate = stack.steps});
}

// `whitened` is in the side's basis.
void accumulate_eigenvalues(const Stack& stack, const Side& side, const at::Tensor& whitened,
                            double share, double beta) {
  const at::Tensor& values = side.eigenvalues;
  const at::Tensor fresh = kernels::backend_for(values)
                               .squared_row_norms({whitened, 1, side.dim})
                               .to(values.scalar_type())
                               .mul_(share);
  with_state_type(values, [&]<class T>(T) {
    const int64_t size = values.size(1);
    const kernels::MomentumPass<T, T> pass{rows_of<const T>(fresh, size),
                                           rows_of<T>(values, size),
                                           rows_of<T>(values, size),
                                           stack.steps.const_data_ptr<int64_t>(),
                                           beta,
                                           1};
    kernels::run_pass(values, pass, stack.members(), size);
  });
}

}  // namespace

bool has_eigenvalues(const Stack& stack) {
  return std::ranges::any_of(stack.each_dim("eigenvalues"),
                             [](const at::Tensor& values) { return values.numel() > 0; });
}

void estimate_eigenvalues(const Stack& stack) {
  const ScratchScope rarely(ScratchScope::kBorrow);
  const PrecisionScope careful(PrecisionScope::careful());
  for (int64_t dim = 0; dim < stack.dims(); ++dim) {
    at::Tensor values = stack.each_dim("eigenvalues")[dim];
    if (values.numel() == 0) continue;
    const at::Tensor& basis = stack.each_dim("basis")[dim];
    const at::Tensor power = empty_state(basis);
    kernels::multiply(matrices(power), kernels::symmetric_matrices(stack.each_dim("factor")[dim]),
                      matrices(basis));
    // Only rounding makes one negative, and its size then says how little is known. Taken as eps,
    // it would outweigh all the others.
    at::sum_out(values, power.mul_(basis), 1).abs_();
  }
}

at::Tensor rotate_and_accumulate_kl(const Stack& stack, const at::Tensor& grad,
                                    at::TensorList bases, double beta, double eps) {
  const Sides sides = sides_of(stack, bases, eps);
  // The rotation's last product is the dearest, and what goes into it serves that side's factor.
  const Side& longest = sides.back();
  at::Tensor work = grad;
  for (const Side& side : sides) {
    if (&side != &longest) work = along(work, side, /*into_basis=*/true);
  }
  at::Tensor rotated = along(work, longest, /*into_basis=*/true);
  whiten(work, work, sides, longest);
  accumulate_factor(stack, longest, work, share_of(sides, longest), beta);

  for (const Side& side : sides) {
    const double share = share_of(sides, side);
    whiten(work, rotated, sides, side);
    accumulate_eigenvalues(stack, side, work, share, beta);
    if (&side == &longest) continue;
    accumulate_factor(stack, side, along(work, side, /*into_basis=*/false), share, beta);
  }
  return rotated;
}

}  // namespace shardopt::ops::steps
