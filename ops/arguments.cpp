#include "ops/arguments.h"

#include <ATen/OpMathType.h>

#include "ops/overlap.h"

namespace shardopt::ops {

std::ostream& operator<<(std::ostream& stream, const Argument& argument) {
  stream << argument.name;
  return argument.index < 0 ? stream : stream << '[' << argument.index << ']';
}

at::ScalarType state_dtype(const at::Tensor& tensor) {
  return at::toOpMathType(tensor.scalar_type());
}

bool has_shape(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  return tensor.sym_sizes().equals(shape);
}

Checks::Checks(std::string_view op, const Argument& lead) : op_(op), lead_(lead) {
  const at::ScalarType dtype = lead.tensor.scalar_type();
  require(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      lead, " has dtype ", dtype, "; pass float32, float64, bfloat16 or float16");
}

void Checks::on_device(const Argument& argument) const {
  const at::Tensor& tensor = argument.tensor;
  require(tensor.device() == lead_.tensor.device(), argument, " is on device ", tensor.device(),
          " but ", lead_, " is on ", lead_.tensor.device(), "; move them to one device");
}

void Checks::state(const Argument& argument) const {
  on_device(argument);
  require(argument.tensor.scalar_type() == state_dtype(lead_.tensor), argument, " has dtype ",
          argument.tensor.scalar_type(), " but must be ", state_dtype(lead_.tensor),
          ": state is float64 for float64 gradients, and float32 for all others");
}

void Checks::like_lead(const Argument& argument) const {
  on_device(argument);
  const at::ScalarType dtype = argument.tensor.scalar_type();
  require(dtype == lead_.tensor.scalar_type() || dtype == state_dtype(lead_.tensor), argument,
          " has dtype ", dtype, " but ", lead_, " has ", lead_.tensor.scalar_type(),
          "; give them the same");
  require(has_shape(argument.tensor, lead_.tensor.sym_sizes()), argument, " has shape ",
          argument.tensor.sym_sizes(), " but must have the shape of ", lead_, ", ",
          lead_.tensor.sym_sizes());
}

void Checks::square_matrices(const Argument& argument) const {
  const at::Tensor& tensor = argument.tensor;
  require(tensor.dim() >= 2 && tensor.sym_size(-1) == tensor.sym_size(-2), argument, " has shape ",
          tensor.sym_sizes(), " but must be square in its last two dimensions");
}

void Checks::scalar(const Argument& argument) const {
  const at::Tensor& tensor = argument.tensor;
  require(tensor.dim() == 0, argument, " has shape ", tensor.sym_sizes(),
          " but must be a 0-dim tensor or a Python number");
  require(!tensor.is_complex(), argument, " has dtype ", tensor.scalar_type(), " but must be real");
  if (!tensor.is_cpu()) on_device(argument);
}

void Checks::writable(const Argument& argument, c10::ArrayRef<Argument> others) const {
  if (argument.tensor.is_meta()) return;
  require(!overlaps_itself(argument.tensor), argument,
          " overlaps itself in memory, as an expanded tensor does; pass a clone");
  for (const Argument& other : others) {
    if (other.name == argument.name && other.index == argument.index) continue;
    require(!overlap(argument.tensor, other.tensor), argument, " is written but overlaps ", other,
            " in memory; pass a clone of one");
  }
}

int64_t Checks::batch_dims(size_t count, std::string_view things) const {
  const int64_t left = lead_.tensor.dim() - static_cast<int64_t>(count);
  require(left >= 0, "got ", count, " ", things, " but ", lead_, " has shape ",
          lead_.tensor.sym_sizes(), "; pass at most one for each dimension");
  return left;
}

c10::SymDimVector Checks::shape_for(int64_t batch_dims, int64_t dim, int64_t repeats) const {
  c10::SymDimVector shape(lead_.tensor.sym_sizes().slice(0, batch_dims));
  shape.append(repeats, lead_.tensor.sym_size(dim));
  return shape;
}

}  // namespace shardopt::ops
