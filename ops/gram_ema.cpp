#include "ops/gram_ema.h"

#include "ops/arguments.h"
#include "ops/groups.h"
#include "ops/registration.h"

namespace shardopt::ops {
namespace {

template <class Weight>
void lerp_product_(const at::Tensor& out, kernels::Structure structure, const at::Tensor& left,
                   const at::Tensor& right, int64_t dim, const Weight& weight) {
  if (out.is_meta()) return;
  const KernelScope scope(out);
  const int64_t batch_dims = out.dim() - 2;
  kernels::multiply(kernels::matrices(out, structure), {left, batch_dims, dim},
                    kernels::Unfolding{right, batch_dims, dim}.t(), kernels::Blend::lerp(weight));
}

// Returns `dim`, counted from the front.
int64_t check_factor(const Checks& checks, const at::Tensor& factor, const at::Tensor& grad,
                     int64_t dim) {
  checks.state({factor, "factor"});
  checks.square_matrices({factor, "factor"});
  const int64_t batch_dims = factor.dim() - 2;
  const int64_t rows_dim = dim < 0 ? dim + grad.dim() : dim;
  checks.require(batch_dims <= rows_dim && rows_dim < grad.dim(), "dim is ", dim,
                 " but must name a dimension of grad, of shape ", grad.sym_sizes(), ", after the ",
                 batch_dims, " batch dimensions of factor");
  const c10::SymDimVector shape = checks.shape_for(batch_dims, rows_dim, 2);
  checks.require(has_shape(factor, shape), "factor has shape ", factor.sym_sizes(), " but must be ",
                 shape, " for dimension ", dim, " of grad, of shape ", grad.sym_sizes());
  checks.writable({factor, "factor"}, {{grad, "grad"}});
  return rows_dim;
}

}  // namespace

void gram_ema_(const at::Tensor& factor, const at::Tensor& grad, int64_t dim,
               const at::Tensor& weight) {
  const Checks checks("gram_ema_", {grad, "grad"});
  const int64_t rows_dim = check_factor(checks, factor, grad, dim);
  checks.scalar({weight, "weight"});
  checks.writable({factor, "factor"}, {{weight, "weight"}});
  lerp_product_(factor, kernels::Structure::kSymmetric, grad, grad, rows_dim, weight);
}

void gram_ema_number_(const at::Tensor& factor, const at::Tensor& grad, int64_t dim,
                      double weight) {
  const int64_t rows_dim = check_factor(Checks("gram_ema_", {grad, "grad"}), factor, grad, dim);
  lerp_product_(factor, kernels::Structure::kSymmetric, grad, grad, rows_dim, weight);
}

void gram_block_ema_(const at::Tensor& block, const at::Tensor& left, const at::Tensor& right,
                     int64_t dim, const at::Tensor& weight) {
  const Checks checks("gram_block_ema_", {left, "left"});
  checks.state({block, "block"});
  checks.require(
      2 <= block.dim() && block.dim() - 2 <= dim && dim < left.dim() && left.dim() == right.dim(),
      "dim is out of range");
  checks.writable({block, "factor"}, {{left, "grad"}, {right, "grad"}});
  lerp_product_(block, kernels::Structure::kDense, left, right, dim, weight);
}

TORCH_LIBRARY_FRAGMENT(shardopt, library) {
  define<gram_ema_>(library,
                    "gram_ema_(Tensor(a!) factor, Tensor grad, int dim, Tensor weight) -> ()");
  define<gram_ema_number_>(
      library, "gram_ema_.Scalar(Tensor(a!) factor, Tensor grad, int dim, float weight) -> ()");
}

TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  define<gram_block_ema_>(
      library,
      "gram_block_ema_(Tensor(a!) block, Tensor left, Tensor right, int dim, Tensor weight) -> ()");
}

}  // namespace shardopt::ops
