// Temporaries that a thread keeps between steps, so that a steady step on a CPU allocates no
// tensor memory, and touches no fresh pages. A GPU's allocator already does that.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

class ScratchScope {
 public:
  // kBorrow uses what is kept, but does not add to it: for rare work, such as a refresh.
  enum Mode : uint8_t { kOff, kBorrow, kKeep };

  explicit ScratchScope(Mode mode);
  ~ScratchScope();
  ScratchScope(const ScratchScope&) = delete;
  ScratchScope& operator=(const ScratchScope&) = delete;

 private:
  Mode before_;
};

// An empty contiguous tensor. Kept memory is free again as soon as no tensor refers to it.
at::Tensor scratch(c10::SymIntArrayRef shape, const at::TensorOptions& options);

inline at::Tensor scratch(at::IntArrayRef shape, const at::TensorOptions& options) {
  return scratch(c10::fromIntArrayRefSlow(shape), options);
}

}  // namespace shardopt::ops
