// Argument checks. They read symbolic sizes and no data, so fake tensors get the same errors.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

namespace shardopt::ops {

// A tensor and what the schema calls it.
struct Argument {
  const at::Tensor& tensor;
  std::string_view name;
  int64_t index = -1;  // its place in a list
};

std::ostream& operator<<(std::ostream& stream, const Argument& argument);

// The dtype of the state for gradients of this dtype, and of the arithmetic on them.
at::ScalarType state_dtype(const at::Tensor& tensor);

// The checks of one call. `lead` sets the device and the precision for the other arguments.
class Checks {
 public:
  Checks(std::string_view op, const Argument& lead);

  template <class... Parts>
  void require(bool condition, const Parts&... message) const {
    TORCH_CHECK(condition, "shardopt.", op_, ": ", message...);
  }

  // fp32 or fp64, as goes with the lead, and on its device.
  void state(const Argument& argument) const;
  // Like the lead in shape, device and precision.
  void like_lead(const Argument& argument) const;
  void square_matrices(const Argument& argument) const;
  // A 0-dim tensor, on the CPU or the lead's device.
  void scalar(const Argument& argument) const;
  // Safe to write: no entry is stored twice, or shared with one of `others`.
  void writable(const Argument& argument, c10::ArrayRef<Argument> others) const;
  // The number of batch dimensions left when `count` things cover the lead's last dimensions.
  [[nodiscard]] int64_t batch_dims(size_t count, std::string_view things) const;

  // The lead's first `batch_dims` sizes, then the size of its dimension `dim`, `repeats` times.
  [[nodiscard]] c10::SymDimVector shape_for(int64_t batch_dims, int64_t dim, int64_t repeats) const;

 private:
  void on_device(const Argument& argument) const;

  std::string_view op_;
  Argument lead_;
};

bool has_shape(const at::Tensor& tensor, c10::SymIntArrayRef shape);

}  // namespace shardopt::ops
