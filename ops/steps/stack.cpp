#include "ops/steps/stack.h"

#include <ATen/ops/where.h>

#include <map>

#include "kernels/backend.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

std::map<std::string, Algorithm>& algorithms() {
  static std::map<std::string, Algorithm> known;
  return known;
}

}  // namespace

bool register_algorithm(const char* name, const Algorithm& algorithm) noexcept {
  return algorithms().emplace(name, algorithm).second;
}

const Algorithm& algorithm_named(const std::string& name) {
  TORCH_CHECK(algorithms().contains(name), "shardopt: there is no algorithm named ", name);
  return algorithms().at(name);
}

SquaredNorms::SquaredNorms(const at::Tensor& stacked) {
  const int64_t members = stacked.size(0);
  const int64_t chunks = kernels::Range{0, stacked.numel() / members}.pieces(kernels::kNormChunk);
  partials_ = scratch(at::IntArrayRef{members, chunks}, stacked.options().dtype(at::kDouble));
  // The order of the entries does not matter, and LAPACK's results are column-major.
  const bool flipped = !stacked.is_contiguous() && stacked.dim() > 2;
  kernels::backend_for(stacked).squared_norms(partials_,
                                              (flipped ? stacked.mT() : stacked).contiguous());
}

void Stack::accumulate_factors(at::TensorList factors, double beta) const {
  for (int64_t dim = 0; dim < dims(); ++dim) {
    if (factors[dim].numel() == 0) continue;
    const kernels::Unfolding rows{grad, 1, dim + 1};
    kernels::multiply(kernels::matrices(factors[dim], kernels::Structure::kSymmetric), rows,
                      rows.t(), {.alpha = 1 - beta, .beta = beta, .gate = steps});
  }
}

at::Tensor Stack::adam(const at::Tensor& x, const kernels::AdamOptions& options) const {
  at::Tensor out = x.is_same(grad) ? empty_state(grad) : x;
  with_state_type(grad, [&]<class T>(T) {
    const auto rows = [&](const at::Tensor& y) { return rows_of<T>(y, entries()); };
    const kernels::AdamPass<T> pass{
        rows_of<const T>(x, entries()),  rows(fixed[0]), rows(fixed[1]), rows(out),
        steps.const_data_ptr<int64_t>(), options};
    kernels::run_pass(grad, pass, grad.size(0), entries());
  });
  return out;
}

void Stack::momentum(double beta, double mix, const at::Tensor& out) const {
  with_state_type(grad, [&]<class T>(T) {
    const kernels::MomentumPass<T> pass{rows_of<const T>(grad, entries()),
                                        rows_of<T>(fixed[0], entries()),
                                        rows_of<T>(out, entries()),
                                        steps.const_data_ptr<int64_t>(),
                                        beta,
                                        mix};
    kernels::run_pass(grad, pass, grad.size(0), entries());
  });
}

at::Tensor Stack::evaluate(const Scale& scale) const {
  at::Tensor values = scratch(steps.sizes(), grad.options());
  with_state_type(grad, [&]<class T>(T) {
    const kernels::ScalePass<T> pass{scale, std::numeric_limits<T>::max(),
                                     steps.const_data_ptr<int64_t>(), values.mutable_data_ptr<T>()};
    kernels::run_pass(grad, pass, 1, grad.size(0));
  });
  return values;
}

void Stack::try_refresh(at::TensorList targets,
                        c10::function_ref<std::vector<at::Tensor>()> refresh) const {
  const ScratchScope rarely(ScratchScope::kBorrow);
  std::vector<at::Tensor> fresh;
  try {
    fresh = refresh();
  } catch (const c10::LinAlgError&) {
    failed_refreshes().add_(1);
    return;
  }
  const at::Tensor total = SquaredNorms(fresh[0]).totals();
  for (size_t i = 1; i < fresh.size(); ++i) total.add_(SquaredNorms(fresh[i]).totals());
  if (!std::isfinite(total.sum().item<double>())) {
    const at::Tensor failed = total.isfinite().logical_not_();
    failed_refreshes().add_(failed);
    for (size_t i = 0; i < fresh.size(); ++i) {
      fresh[i] = at::where(per_member(failed, fresh[i]), targets[i], fresh[i]);
    }
  }
  for (size_t i = 0; i < fresh.size(); ++i) targets[i].copy_(fresh[i]);
}

at::Tensor per_member(const at::Tensor& vector, const at::Tensor& stacked) {
  at::DimVector shape(stacked.dim(), 1);
  shape[0] = -1;
  return vector.view(shape);
}

at::Tensor multiply_each_dim(at::Tensor x, at::TensorList matrices, bool transposed) {
  for (int64_t dim = 1; dim < x.dim(); ++dim) {
    if (matrices[dim - 1].numel() == 0) continue;
    const kernels::Unfolding matrix = kernels::matrices(matrices[dim - 1]);
    at::Tensor product = empty_state(x);
    kernels::multiply({product, 1, dim}, transposed ? matrix.t() : matrix, {x, 1, dim});
    x = std::move(product);
  }
  return x;
}

}  // namespace shardopt::ops::steps
