#include "ops/overlap.h"

#include <torch/library.h>

#include <algorithm>
#include <vector>

namespace shardopt::ops {
namespace {

// The bytes from a tensor's first entry to the end of its last.
struct Span {
  intptr_t begin;
  intptr_t end;
};

Span span_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const auto begin = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  return {begin, begin + ((last + 1) * tensor.element_size())};
}

template <class Test>
bool any_address(const at::Tensor& tensor, intptr_t first, int64_t dim, const Test& test) {
  if (dim == tensor.dim()) return test(first);
  const int64_t step = tensor.stride(dim) * tensor.element_size();
  for (int64_t i = 0; i < tensor.size(dim); ++i) {
    if (any_address(tensor, first + (i * step), dim + 1, test)) return true;
  }
  return false;
}

// One bit for each entry-sized slot of a tensor's span, set where it has an entry.
class Footprint {
 public:
  explicit Footprint(const at::Tensor& tensor)
      : span_(span_of(tensor)),
        slot_(tensor.element_size()),
        taken_((span_.end - span_.begin) / slot_) {
    any_address(tensor, span_.begin, 0, [&](intptr_t address) {
      auto bit = taken_[(address - span_.begin) / slot_];
      repeats_ = repeats_ || bit;
      bit = true;
      return false;
    });
  }

  [[nodiscard]] bool repeats() const { return repeats_; }

  [[nodiscard]] bool touches(intptr_t address, int64_t bytes) const {
    const intptr_t end = std::min(address + bytes, span_.end);
    for (intptr_t byte = std::max(address, span_.begin); byte < end; ++byte) {
      if (taken_[(byte - span_.begin) / slot_]) return true;
    }
    return false;
  }

 private:
  Span span_;
  int64_t slot_;
  std::vector<bool> taken_;
  bool repeats_ = false;
};

}  // namespace

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device()) return false;
  const Span first = span_of(a);
  const Span second = span_of(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  // Views of one buffer can interleave without touching, as its left and right halves do.
  const Footprint footprint(a);
  return any_address(b, second.begin, 0, [&](intptr_t address) {
    return footprint.touches(address, b.element_size());
  });
}

bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> strides_and_sizes;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) strides_and_sizes.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(strides_and_sizes);
  int64_t reach = 0;
  for (const auto& [stride, size] : strides_and_sizes) {
    if (stride <= reach) return Footprint(tensor).repeats();
    reach += (size - 1) * stride;
  }
  return false;
}

// For the sharding rules, which must refuse before they communicate.
TORCH_LIBRARY_FRAGMENT(shardopt_local, library) {
  library.def("overlap(Tensor a, Tensor b) -> bool", overlap);
  library.def("overlaps_itself(Tensor tensor) -> bool", overlaps_itself);
}

}  // namespace shardopt::ops
