// What an optimizer's algorithm is written on: some matrices of one shape, stacked, whole and
// contiguous. On a CPU a stack is one matrix, and on a GPU all that are alike.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/common/passes/moments.h"
#include "kernels/precision.h"

namespace shardopt::ops::steps {

using kernels::Scale;

// Each member's squared norm, on the device, and in fp64 so that it cannot overflow or vanish.
class SquaredNorms {
 public:
  explicit SquaredNorms(const at::Tensor& stacked);
  // Of contiguous tensors that hold `members` between them.
  SquaredNorms(at::TensorList tensors, int64_t members);
  [[nodiscard]] kernels::Norms view() const {
    return {partials_.const_data_ptr<double>(), partials_.size(1)};
  }
  [[nodiscard]] at::Tensor totals() const { return partials_.sum(1); }
  // False as well if that cannot be told without waiting for a device.
  [[nodiscard]] bool known_finite() const;

 private:
  at::Tensor partials_;
};

// What an algorithm keeps and reads. Python asks for these, and checks its own against them.
struct Signature {
  std::vector<std::string> state;   // the first is shaped like the gradient
  std::vector<std::string> by_dim;  // each is a tensor for each dimension, empty if it is not used
  std::vector<std::string> options;
  std::vector<std::string> refreshed;  // the state that changes only in a step with `try_refresh`
};

struct Stack {
  // Stands for a step past the algorithm's start, which the host has not looked up.
  static constexpr int64_t kSteady = std::numeric_limits<int64_t>::max();

  at::TensorList grads;  // each member's, contiguous and of one dtype; only to be read
  const Signature& names;
  at::TensorList tensors;   // the state, in the order of `names`
  const at::Tensor& steps;  // each member's, from 1; 0 if its gradient is not finite
  int64_t step;             // the same for all members. It is always known in a refresh.
  at::IntArrayRef seeds;    // if a refresh is due, one for each member
  bool batched;             // for a device that is slow at LAPACK and should not be waited for
  // Takes the update, a direction and its scale. Without a call the weights stay as they are.
  // So do they, and it counts as a skip, if the update is not finite. The scale's `own`, if it has
  // them, must be the direction's norms.
  c10::function_ref<void(const at::Tensor&, const Scale&)> emit;
  c10::function_ref<at::Tensor()> failed_refreshes;
  bool is_rounded;      // the state is stored in bf16 between steps
  bool& has_refreshed;  // is set by `try_refresh`

  [[nodiscard]] bool refresh_due() const { return !seeds.empty(); }
  [[nodiscard]] int64_t members() const { return std::ssize(grads); }
  [[nodiscard]] int64_t dims() const { return first().dim() - 1; }
  [[nodiscard]] int64_t entries() const { return grads[0].numel(); }
  [[nodiscard]] const at::Tensor& first() const { return tensors[0]; }
  [[nodiscard]] const at::Tensor& state(std::string_view name) const;
  [[nodiscard]] at::TensorList each_dim(std::string_view name) const;

  // The gradients as one tensor, only to be read. It is a copy unless they already lie so.
  [[nodiscard]] at::Tensor gradient(at::ScalarType dtype) const;
  // Moves each dimension's factor, if it has one, toward the Gram matrix of `grad`.
  void accumulate_factors(const at::Tensor& grad, at::TensorList factors, double beta) const;
  // Moves exp_avg and exp_avg_sq as Adam's moments of `x`. `out` ← its direction, in the dtype
  // of `x`, which it may be.
  void adam(const at::Tensor& x, const kernels::AdamOptions& options, const at::Tensor& out) const;
  // Moves the first state tensor as the momentum. `out` ← lerp(grad, momentum, mix).
  void momentum(double beta, double mix, const at::Tensor& out) const;
  // A vector of each member's scale.
  [[nodiscard]] at::Tensor evaluate(const Scale& scale, const kernels::Screen& screen = {}) const;
  // out ← x, with each member scaled. `out` may be `x`.
  void rescale(const at::Tensor& x, const Scale& scale, const at::Tensor& out) const;

  // Runs a refresh, which returns new values for `targets`. A member for which it fails, or gives
  // values that are not finite, keeps the old ones, and that is counted.
  void try_refresh(at::TensorList targets,
                   c10::function_ref<std::vector<at::Tensor>()> refresh) const;
};

// A vector with one entry for each member, shaped to broadcast against `stacked`.
at::Tensor per_member(const at::Tensor& vector, const at::Tensor& stacked);

// A stack of `members`, in the shape of `like`.
at::Tensor gathered(at::TensorList members, const at::Tensor& like, at::ScalarType dtype);

// `x`, multiplied along each dimension by its matrix or that matrix's transpose, if it has one.
at::Tensor multiply_each_dim(at::Tensor x, at::TensorList matrices, bool transposed);

// Each is a list of numbers, and most have one.
class Options {
 public:
  using Values = c10::Dict<std::string, c10::List<double>>;

  explicit Options(const Values& values) : values_(values) {}
  double operator[](const char* name) const { return values_.at(name).get(0); }
  [[nodiscard]] bool flag(const char* name) const { return (*this)[name] != 0; }
  [[nodiscard]] std::vector<double> list(const char* name) const { return values_.at(name).vec(); }

 private:
  const Values& values_;
};

using StackStep = std::function<void(const Stack&)>;

struct Algorithm {
  Signature names;
  StackStep (*configure)(const Options&);
  kernels::Precision fastest;  // what precision="auto" means where there are tensor cores
};

struct Names {
  std::initializer_list<const char*> state, by_dim, options;
  // NOLINTNEXTLINE(readability-redundant-member-init): so that an algorithm may leave it out
  std::initializer_list<const char*> refreshed = {};
};

// Each algorithm's file calls this as the library loads.
bool register_algorithm(const char* name, const Names& names,
                        StackStep (*configure)(const Options&),
                        kernels::Precision fastest = kernels::Precision::kTf32) noexcept;
const Algorithm& algorithm_named(const std::string& name);

}  // namespace shardopt::ops::steps
