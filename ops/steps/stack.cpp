#include "ops/steps/stack.h"

#include <ATen/ops/where.h>

#include <map>

#include "kernels/backend.h"
#include "kernels/cpu/copies.h"
#include "ops/steps/parts.h"
#include "ops/tensors.h"

namespace shardopt::ops::steps {
namespace {

using kernels::Bf16;
using kernels::Fp16;
using kernels::with_stored_type;

std::map<std::string, Algorithm>& algorithms() {
  static std::map<std::string, Algorithm> known;
  return known;
}

// The order of the entries does not matter to a norm, and LAPACK's results are column-major.
at::Tensor in_any_order(const at::Tensor& stacked) {
  return (!stacked.is_contiguous() && stacked.dim() > 2 ? stacked.mT() : stacked).contiguous();
}

size_t place_of(std::string_view name, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, name);
  TORCH_CHECK(found != names.end(), "shardopt: the algorithm has registered no state named ", name);
  return found - names.begin();
}

bool lie_end_to_end(at::TensorList tensors) {
  const auto apart = [](const at::Tensor& a, const at::Tensor& b) {
    return !a.is_alias_of(b) || a.storage_offset() + a.numel() != b.storage_offset();
  };
  return std::ranges::adjacent_find(tensors, apart) == tensors.end();
}

}  // namespace

bool register_algorithm(const char* name, const Names& names,
                        StackStep (*configure)(const Options&),
                        kernels::Precision fastest) noexcept {
  const auto kept = [](auto list) { return std::vector<std::string>(list.begin(), list.end()); };
  const Algorithm algorithm{
      {kept(names.state), kept(names.by_dim), kept(names.options), kept(names.refreshed)},
      configure,
      fastest};
  return algorithms().emplace(name, algorithm).second;
}

const Algorithm& algorithm_named(const std::string& name) {
  TORCH_CHECK(algorithms().contains(name), "shardopt: there is no algorithm named ", name);
  return algorithms().at(name);
}

SquaredNorms::SquaredNorms(const at::Tensor& stacked)
    : SquaredNorms(in_any_order(stacked), stacked.size(0)) {}

SquaredNorms::SquaredNorms(at::TensorList tensors, int64_t members) {
  const at::Tensor& first = tensors[0];
  const kernels::Range entries{0, first.numel() * std::ssize(tensors) / members};
  partials_ = scratch(at::IntArrayRef{members, entries.pieces(kernels::kNormChunk)},
                      first.options().dtype(at::kDouble));
  kernels::backend_for(first).squared_norms(partials_, tensors);
}

bool SquaredNorms::known_finite() const {
  if (!partials_.is_cpu()) return false;
  const auto* first = partials_.const_data_ptr<double>();
  return std::all_of(first, first + partials_.numel(), [](double x) { return std::isfinite(x); });
}

const at::Tensor& Stack::state(std::string_view name) const {
  return tensors[place_of(name, names.state)];
}

at::TensorList Stack::each_dim(std::string_view name) const {
  return tensors.slice(names.state.size() + (place_of(name, names.by_dim) * dims()), dims());
}

at::Tensor Stack::gradient(at::ScalarType dtype) const {
  if (grads[0].scalar_type() != dtype || !lie_end_to_end(grads)) {
    return gathered(grads, first(), dtype);
  }
  return grads[0].as_strided(first().sizes(), first().strides());
}

void Stack::accumulate_factors(const at::Tensor& grad, at::TensorList factors, double beta) const {
  for (int64_t dim = 0; dim < dims(); ++dim) {
    if (factors[dim].numel() == 0) continue;
    const kernels::Unfolding rows{grad, 1, dim + 1};
    kernels::multiply(kernels::matrices(factors[dim], kernels::Structure::kSymmetric), rows,
                      rows.t(), {.alpha = 1 - beta, .beta = beta, .gate = steps});
  }
}

void Stack::adam(const at::Tensor& x, const kernels::AdamOptions& options,
                 const at::Tensor& out) const {
  kernels::with_type<float, double, Bf16>(x, [&]<class G>(G) {
    using T = kernels::Wide<G>;
    const kernels::AdamPass<G> pass{rows_of<const G>(x, entries()),
                                    rows_of<T>(state("exp_avg"), entries()),
                                    rows_of<T>(state("exp_avg_sq"), entries()),
                                    rows_of<G>(out, entries()),
                                    steps.const_data_ptr<int64_t>(),
                                    options};
    kernels::run_pass(x, pass, members(), entries());
  });
}

void Stack::momentum(double beta, double mix, const at::Tensor& out) const {
  c10::SmallVector<kernels::AnyJob, 1> jobs;
  kernels::with_type<float, double, Bf16>(out, [&]<class Out>(Out) {
    using T = kernels::Wide<Out>;
    with_stored_type<T, Bf16>(grads[0], [&]<class G>(G) {
      for (int64_t i = 0; i < members(); ++i) {
        const kernels::MomentumPass<G, Out> pass{rows_of<const G>(grads[i], 0),
                                                 {rows_of<T>(first(), entries())[i], 0},
                                                 {rows_of<Out>(out, entries())[i], 0},
                                                 steps.const_data_ptr<int64_t>() + i,
                                                 beta,
                                                 mix};
        jobs.emplace_back(kernels::Job{pass, 1, entries()});
      }
    });
  });
  kernels::backend_for(out).run_jobs({jobs.data(), jobs.size()});
}

at::Tensor Stack::evaluate(const Scale& scale, const kernels::Screen& screen) const {
  at::Tensor values = scratch(steps.sizes(), first().options());
  with_state_type(values, [&]<class T>(T) {
    const kernels::ScalePass<T> pass{scale, std::numeric_limits<T>::max(),
                                     steps.const_data_ptr<int64_t>(), values.mutable_data_ptr<T>(),
                                     screen};
    kernels::run_pass(values, pass, 1, members());
  });
  return values;
}

void Stack::rescale(const at::Tensor& x, const Scale& scale, const at::Tensor& out) const {
  const at::Tensor factors = evaluate(scale);
  kernels::with_type<float, double, Bf16, Fp16>(out, [&]<class To>(To) {
    using T = kernels::Wide<To>;
    with_stored_type<T, Bf16>(x, [&]<class From>(From) {
      const kernels::CopyPass<From, To> pass{rows_of<const From>(x, entries()),
                                             rows_of<To>(out, entries()),
                                             {rows_of<const T>(factors, 1)}};
      kernels::run_pass(x, pass, members(), entries());
    });
  });
}

void Stack::try_refresh(at::TensorList targets,
                        c10::function_ref<std::vector<at::Tensor>()> refresh) const {
  const ScratchScope rarely(ScratchScope::kBorrow);
  has_refreshed = true;
  std::vector<at::Tensor> fresh;
  try {
    fresh = refresh();
  } catch (const c10::LinAlgError&) {
    failed_refreshes().add_(1);
    return;
  }
  const std::vector<SquaredNorms> norms(fresh.begin(), fresh.end());
  if (!std::ranges::all_of(norms, &SquaredNorms::known_finite)) {
    const at::Tensor total = norms[0].totals();
    for (size_t i = 1; i < fresh.size(); ++i) total.add_(norms[i].totals());
    if (!std::isfinite(total.sum().item<double>())) {
      const at::Tensor failed = total.isfinite().logical_not_();
      failed_refreshes().add_(failed);
      for (size_t i = 0; i < fresh.size(); ++i) {
        fresh[i] = at::where(per_member(failed, fresh[i]), targets[i], fresh[i]);
      }
    }
  }
  for (size_t i = 0; i < fresh.size(); ++i) kernels::cpu::copy_matrices(targets[i], fresh[i]);
}

at::Tensor per_member(const at::Tensor& vector, const at::Tensor& stacked) {
  at::DimVector shape(stacked.dim(), 1);
  shape[0] = -1;
  return vector.view(shape);
}

at::Tensor gathered(at::TensorList members, const at::Tensor& like, at::ScalarType dtype) {
  at::Tensor stacked = empty_as(like, dtype);
  PartJobs jobs(like);
  for (int64_t i = 0; i < std::ssize(members); ++i) jobs.copy({stacked, i}, {members[i]});
  jobs.run();
  return stacked;
}

at::Tensor multiply_each_dim(at::Tensor x, at::TensorList matrices, bool transposed) {
  for (int64_t dim = 1; dim < x.dim(); ++dim) {
    if (matrices[dim - 1].numel() == 0) continue;
    const kernels::Unfolding matrix = kernels::matrices(matrices[dim - 1]);
    at::Tensor product = empty_operand(x);
    kernels::multiply({product, 1, dim}, transposed ? matrix.t() : matrix, {x, 1, dim});
    x = std::move(product);
  }
  return x;
}

}  // namespace shardopt::ops::steps
