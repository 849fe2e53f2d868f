// State may be stored in less room than it is computed in: in bf16, or as the upper triangle of a
// factor that is triangular or symmetric. An algorithm sees neither.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/steps/stack.h"

namespace shardopt::ops::steps {

// A stack's state for the length of one step. What is stored as it is computed on is not copied.
//
// A factor comes with zeros below its diagonal. If it is symmetric, the product that accumulates it
// fills them in.
class WorkingState {
 public:
  WorkingState(at::TensorList stored, const Signature& names);

  [[nodiscard]] at::TensorList tensors() const { return tensors_; }
  // Stores what may have changed. Each member's rounding follows from its seed and its step.
  void store(at::IntArrayRef seeds, const at::Tensor& steps, bool has_refreshed) const;

 private:
  [[nodiscard]] bool changes_in_every_step(size_t index) const;

  at::TensorList stored_;
  const Signature& names_;
  c10::SmallVector<at::Tensor, 8> tensors_;
};

}  // namespace shardopt::ops::steps
