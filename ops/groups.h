// Runs an algorithm over a batch, in the groups that suit the device.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <vector>

#include "kernels/backend.h"

namespace shardopt::ops {

// Some members of a batch.
class Group {
 public:
  Group() = default;
  Group(int64_t dim, kernels::Range members) : dim_(dim), members_(members) {}

  // These members of a tensor that starts with the batch dimensions.
  at::Tensor operator()(const at::Tensor& tensor) const {
    return dim_ < 0 ? tensor : tensor.narrow(dim_, members_.begin, members_.size());
  }
  std::vector<at::Tensor> operator()(at::TensorList tensors) const {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& tensor : tensors) parts.push_back((*this)(tensor));
    return parts;
  }

 private:
  int64_t dim_ = -1;  // the whole batch
  kernels::Range members_{};
};

// What the ATen calls inside an op run under: its device, and neither autograd nor autocast.
class KernelScope {
 public:
  explicit KernelScope(const at::Tensor& tensor) : device_(tensor.device()) {}

 private:
  c10::DeviceGuard device_;
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// Calls `run` with groups that cover the batch of `lead`. A fake or empty `lead` has none.
template <class Run>
void for_each_group(const at::Tensor& lead, int64_t batch_dims, const Run& run) {
  if (lead.is_meta() || lead.numel() == 0) return;
  const at::IntArrayRef batch = lead.sizes().slice(0, batch_dims);
  const int64_t dim = std::ranges::max_element(batch) - batch.begin();
  const int64_t count = batch.empty() ? 1 : batch[dim];
  const kernels::Precision precision = kernels::PrecisionScope::current();
  const auto run_members = [&](kernels::Range members) {
    const KernelScope scope(lead);  // per group, since each thread has its own dispatch state
    const kernels::PrecisionScope rounding(precision);
    run(members.size() == count ? Group() : Group(dim, members));
  };
  kernels::backend_for(lead).for_each_group(count, lead.numel() / count, run_members);
}

}  // namespace shardopt::ops
