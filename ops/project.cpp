#include "ops/project.h"

#include "ops/groups.h"
#include "ops/modes.h"
#include "ops/registration.h"
#include "ops/tensors.h"

namespace shardopt::ops {

at::Tensor project(const at::Tensor& x, const c10::List<std::optional<at::Tensor>>& bases,
                   bool back) {
  const Checks checks("project", {x, "x"});
  const int64_t batch_dims = checks.batch_dims(bases.size(), "bases");
  std::vector<std::pair<int64_t, at::Tensor>> by_dim;
  for (int64_t dim = batch_dims; dim < x.dim(); ++dim) {
    const std::optional<at::Tensor> basis = bases.get(dim - batch_dims);
    if (!basis.has_value() || !basis->defined()) continue;
    const Argument argument{*basis, "bases", dim - batch_dims};
    checks.state(argument);
    const c10::SymDimVector shape = checks.shape_for(basis->dim() > 2 ? batch_dims : 0, dim, 2);
    checks.require(has_shape(*basis, shape), argument, " has shape ", basis->sym_sizes(),
                   " but must be ", shape, " for dimension ", dim, " of x, of shape ",
                   x.sym_sizes());
    by_dim.emplace_back(dim, *basis);
  }

  at::Tensor out = empty_state(x);
  for_each_group(x, batch_dims, [&](const Group& group) {
    std::vector<Mode> modes;
    for (const auto& [dim, basis] : by_dim) {
      const kernels::Unfolding matrix = kernels::matrices(basis.dim() > 2 ? group(basis) : basis);
      modes.push_back({dim, back ? matrix : matrix.t()});
    }
    apply_modes(group(out), group(x), batch_dims, modes);
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(shardopt, library) {
  define<project>(library, "project(Tensor x, Tensor?[] bases, bool back=False) -> Tensor");
}

}  // namespace shardopt::ops
