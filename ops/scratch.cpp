#include "ops/scratch.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace shardopt::ops {
namespace {

// Norms and scales get buffers of this size, so that they never tie up a matrix's.
constexpr size_t kSmallBytes = 4096;

thread_local ScratchScope::Mode mode_in_force = ScratchScope::kOff;

// The tightest free buffer that fits. Failing that, with `grow`, the largest free one is replaced.
const c10::Storage* find_buffer(size_t bytes, bool grow) {
  thread_local std::vector<c10::Storage> kept;  // smallest first
  auto too_small = kept.end();
  for (auto buffer = kept.begin(); buffer != kept.end(); ++buffer) {
    if (!buffer->unique() || (buffer->nbytes() == kSmallBytes) != (bytes == kSmallBytes)) continue;
    if (buffer->nbytes() >= bytes) return &*buffer;
    too_small = buffer;
  }
  if (!grow) return nullptr;
  if (too_small != kept.end()) kept.erase(too_small);
  const auto place = std::ranges::lower_bound(kept, bytes, {}, &c10::Storage::nbytes);
  return &*kept.emplace(place, c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
}

}  // namespace

ScratchScope::ScratchScope(Mode mode) : before_(std::exchange(mode_in_force, mode)) {}

ScratchScope::~ScratchScope() {
  mode_in_force = before_;
}

at::Tensor scratch(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  if (mode_in_force != ScratchScope::kOff && options.device().is_cpu()) {
    const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
    const size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
    const bool grow = mode_in_force == ScratchScope::kKeep;
    if (const c10::Storage* buffer = find_buffer(std::max(bytes, kSmallBytes), grow)) {
      auto tensor = at::detail::make_tensor<c10::TensorImpl>(
          c10::Storage(*buffer), c10::DispatchKeySet(c10::DispatchKey::CPU), options.dtype());
      tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
      return tensor;
    }
  }
  return at::empty_symint(shape, options);
}

}  // namespace shardopt::ops
