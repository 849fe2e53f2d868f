// What the optimizers' steps share. A step takes many matrices, each whole, contiguous and in its
// state's dtype, and turns each gradient into its update in place.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

namespace shardopt::ops::steps {

// One matrix of a step. Its state is some fixed tensors, then some for each of its dimensions. A
// dimension that is not preconditioned has empty ones.
struct Matrix {
  size_t index;
  const at::Tensor& grad;
  at::TensorList fixed;
  at::TensorList by_dim;
  int64_t step;  // counts this one, from 1, and none that were skipped
  int64_t* failed_refreshes;

  // Runs a refresh, which returns new values for `targets`. If it fails, or they are not finite,
  // the old ones stay and that is counted.
  // NOLINTNEXTLINE(modernize-use-nodiscard): only a caller with more to do needs the outcome
  bool try_refresh(at::TensorList targets,
                   c10::function_ref<std::vector<at::Tensor>()> refresh) const;

  // Each dimension's tensor of the `kind`-th kind.
  [[nodiscard]] at::TensorList each_dim(int64_t kind) const {
    return by_dim.slice(kind * grad.dim(), grad.dim());
  }
};

struct StateShape {
  size_t fixed;
  size_t per_dim;
};

// `states` lists for each matrix its counts (int64 on the CPU: steps, skipped steps, failed
// refreshes), and then its state.
// Returns the indices of those skipped, with their state as it was, for a non-finite gradient.
std::vector<int64_t> for_each_matrix(at::TensorList grads, at::TensorList states, StateShape shape,
                                     c10::function_ref<void(const Matrix&)> step);

// Makes `update` one that leaves the weights alone.
void cancel(const at::Tensor& update);

struct Adam {
  double beta1, beta2, eps;
  double scale = 1;
  double root_scale = 1;

  // With the bias corrections where torch.optim.AdamW puts them.
  [[nodiscard]] Adam corrected(int64_t step) const;
  // grad ← scale · m / (root_scale · √v + eps), once it has moved the moments.
  void run(const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq) const;
};

double bias_correction(double beta, int64_t step);

at::Tensor squared_norm(const at::Tensor& x);
// Right even where the square of it overflows.
at::Tensor safe_norm(const at::Tensor& x);

// out ← x, multiplied along each dimension by its matrix or that matrix's transpose, if it has one.
void multiply_each_dim(const at::Tensor& out, const at::Tensor& x, at::TensorList matrices,
                       bool transposed);

// Moves each dimension's factor, if it has one, toward the gradient's Gram matrix.
void accumulate_factors(at::TensorList factors, const at::Tensor& grad, double beta);

}  // namespace shardopt::ops::steps
