// Each step multiplies X by a polynomial Z of R = XXᵀ, and the next R is Z R Z. So several steps
// can run on the small, symmetric R alone, and X is touched once for all of them.
#include "ops/newton_schulz.h"

#include "ops/groups.h"
#include "ops/registration.h"
#include "ops/tensors.h"

namespace shardopt::ops {
namespace {

using kernels::matrices;
using kernels::Structure;
using kernels::Unfolding;

// Muon's coefficients.
constexpr double kLinear = 3.4445;
constexpr double kCubic = -4.7750;
constexpr double kQuintic = 2.0315;

// Each step on R multiplies its rounding errors by kLinear², so R is made afresh from X this often.
constexpr int64_t kStepsPerGram = 3;

// A temporary this small is not worth splitting.
constexpr int64_t kSmallElements = int64_t{1} << 16;

// Polynomials of one matrix commute, so their products are symmetric.
void multiply_commuting(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                        const kernels::Blend& blend = {}) {
  kernels::multiply(matrices(out, Structure::kSymmetric), matrices(a), matrices(b), blend);
}

void step_polynomial(const at::Tensor& out, const at::Tensor& gram) {
  multiply_commuting(out.copy_(gram), gram, gram, {.alpha = kQuintic, .beta = kCubic});
  diagonal_of(out).add_(kLinear);
}

// Uses `gram` up.
at::Tensor multiplier(const at::Tensor& gram, int64_t steps, bool normalise) {
  at::Tensor squared_norm;
  if (normalise) {
    squared_norm = nonzero_(diagonal_of(gram).sum(-1, /*keepdim=*/true).unsqueeze(-1));
    gram.div_(squared_norm);
  }
  at::Tensor total = empty_state(gram);
  if (steps == 0) {
    diagonal_of(total.zero_()).fill_(1);
  } else {
    step_polynomial(total, gram);
  }
  if (steps > 1) {
    const at::Tensor polynomial = empty_state(gram);
    at::Tensor spare = empty_state(gram);
    for (int64_t step = 1; step < steps; ++step) {
      const at::Tensor& last = step == 1 ? total : polynomial;
      multiply_commuting(spare, gram, last);
      multiply_commuting(gram, last, spare);
      step_polynomial(polynomial, gram);
      multiply_commuting(spare, polynomial, total);
      std::swap(total, spare);
    }
  }
  return normalise ? total.div_(squared_norm.sqrt_()) : total;
}

// x ← matrix · x, a few columns at a time, so that no second x is needed.
void multiply_in_place(const at::Tensor& matrix, const Unfolding& x) {
  constexpr int64_t kMaxParts = 8;
  const int64_t cols_dim = x.dim == x.batch_dims ? x.dim + 1 : x.dim - 1;
  const kernels::Range cols{0, x.cols()};
  const int64_t width = std::max({x.rows(), cols.pieces(kMaxParts), kSmallElements / x.rows()});
  for (int64_t index = 0; index < cols.pieces(width); ++index) {
    const kernels::Range span = cols.piece(index, width);
    const at::Tensor part = x.tensor.narrow(cols_dim, span.begin, span.size());
    const at::Tensor product = empty_state(part);
    kernels::multiply({product, x.batch_dims, x.dim}, matrices(matrix),
                      {part, x.batch_dims, x.dim});
    part.copy_(product);
  }
}

void orthogonalise(const at::Tensor& out, const at::Tensor& x, int64_t steps) {
  const int64_t batch_dims = x.dim() - 2;
  const int64_t dim = x.size(-2) <= x.size(-1) ? batch_dims : batch_dims + 1;
  const int64_t side = x.size(dim);
  // On a square X a step on R costs as much as a step on X, which is the more accurate.
  const bool oblong = 4 * std::max(x.size(-2), x.size(-1)) >= 5 * side;
  const int64_t run_length = oblong ? kStepsPerGram : 1;
  const kernels::Range all{0, steps};
  const int64_t runs = std::max<int64_t>(1, all.pieces(run_length));

  const at::Tensor result = out.scalar_type() == state_dtype(x) ? out : empty_state(x);
  // With the largest entry at one, the squares neither overflow nor vanish.
  result.copy_(x).div_(nonzero_(max_magnitude(result)));

  const Unfolding wide{result, batch_dims, dim};
  at::DimVector shape(wide.batch());
  shape.append(2, side);
  const at::Tensor gram = at::empty(shape, result.options());
  for (int64_t run = 0; run < runs; ++run) {
    kernels::multiply(matrices(gram, Structure::kSymmetric), wide, wide.t());
    multiply_in_place(multiplier(gram, all.piece(run, run_length).size(), run == 0), wide);
  }
  out.copy_(result);
}

}  // namespace

at::Tensor newton_schulz(const at::Tensor& x, int64_t steps) {
  const Checks checks("newton_schulz", {x, "x"});
  checks.require(x.dim() >= 2, "x has shape ", x.sym_sizes(),
                 " but must have at least two dimensions");
  checks.require(steps >= 0, "steps is ", steps, " but must be zero or positive");
  at::Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  for_each_group(x, x.dim() - 2,
                 [&](const Group& group) { orthogonalise(group(out), group(x), steps); });
  return out;
}

at::Tensor newton_schulz_multiplier(const at::Tensor& gram, int64_t steps, bool normalise) {
  const Checks checks("newton_schulz_multiplier", {gram, "gram"});
  checks.square_matrices({gram, "gram"});
  at::Tensor out = empty_state(gram);
  for_each_group(gram, gram.dim() - 2, [&](const Group& group) {
    const at::Tensor part = group(out);
    part.copy_(multiplier(part.copy_(group(gram)), steps, normalise));
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(shardopt, library) {
  define<newton_schulz>(library, "newton_schulz(Tensor x, int steps=5) -> Tensor");
}

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define<newton_schulz_multiplier>(
      library, "newton_schulz_multiplier(Tensor gram, int steps, bool normalise) -> Tensor");
}

}  // namespace shardopt::ops
