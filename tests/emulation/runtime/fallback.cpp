// Runs ATen's ops for the device, as the CPU's on the same memory. ATen's own fallback copies its
// arguments, which loses their strides and overlaps, and lets devices mix.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_linalg_eigh.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <span>

#include "tests/emulation/runtime/log.h"
#include "tests/emulation/runtime/on_host.h"
#include "tests/emulation/runtime/tensors.h"

namespace emulation {
namespace {

// On CUDA these read a size, a result or an error code back.
const std::set<std::string_view> kWaiting = {
    "_linalg_eigh",  "_linalg_svd", "_unique2",           "bincount",  "equal",
    "masked_select", "nonzero",     "unique_consecutive", "unique_dim"};
const std::set<std::string_view> kIndexing = {"index", "_index_put_impl_"};
const std::set<std::string_view> kNotLaunching = {"resize_", "set_", "is_set_to", "view_as_complex",
                                                  "view_as_real"};

// `value`, with each tensor in it replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

// The twins of one call's tensors: on the CPU, or, if the call is skipped, meta tensors.
class Twins {
 public:
  explicit Twins(bool skipped) : skipped_(skipped) {}

  at::Tensor twin_of(const at::Tensor& tensor) {
    if (!is_on_device(tensor)) return tensor;
    for (const auto& [own, twin] : tensors_) {
      if (own.is_same(tensor)) return twin;
    }
    return tensors_.emplace_back(tensor, view_like(tensor, twin_of(tensor.storage()))).second;
  }

  // An op may have resized its outputs.
  void follow() const {
    for (const auto& [own, twin] : storages_) {
      if (twin.nbytes() > own.nbytes()) take(own, twin);
    }
    for (const auto& [own, twin] : tensors_) {
      if (own.sizes() == twin.sizes() && own.strides() == twin.strides()) continue;
      own.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                       twin.storage_offset());
    }
  }

  [[nodiscard]] at::Tensor original_of(const at::Tensor& result) const {
    for (const auto& [own, twin] : tensors_) {
      if (twin.is_same(result)) return own;
    }
    for (const auto& [own, twin] : storages_) {
      if (twin.is_alias_of(result.storage())) return view_like(result, own);
    }
    const c10::Storage storage = at::empty({0}, at::Device(kDeviceType)).storage();
    take(storage, result.storage());
    return view_like(result, storage);
  }

 private:
  c10::Storage twin_of(const c10::Storage& storage) {
    for (const auto& [own, twin] : storages_) {
      if (own.is_alias_of(storage)) return twin;
    }
    if (!skipped_) return storages_.emplace_back(storage, host_alias(storage)).second;
    const auto bytes = static_cast<int64_t>(storage.nbytes());
    const at::Tensor meta = at::empty({bytes}, at::dtype(at::kByte).device(at::kMeta));
    return storages_.emplace_back(storage, meta.storage()).second;
  }

  void take(const c10::Storage& own, const c10::Storage& twin) const {
    resize(own, twin.nbytes());
    if (!skipped_ && twin.nbytes() > 0) std::memcpy(own.mutable_data(), twin.data(), twin.nbytes());
  }

  bool skipped_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
};

struct Operand {
  std::string name;
  at::Tensor tensor;
  bool written;
};

std::vector<Operand> operands_in(const std::vector<c10::Argument>& parameters,
                                 const torch::jit::Stack& stack) {
  std::vector<Operand> operands;
  const auto values = torch::jit::last(stack, parameters.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::AliasInfo* alias = parameters[i].alias_info();
    map_tensors(values[i], [&](const at::Tensor& tensor) {
      operands.push_back({parameters[i].name(), tensor, alias != nullptr && alias->isWrite()});
      return tensor;
    });
  }
  return operands;
}

// A CPU tensor may join the device's only as a scalar or an index.
void check_devices(std::string_view name, const std::vector<Operand>& operands) {
  for (const auto& [parameter, tensor, written] : operands) {
    const bool is_index = parameter == "indices" && kIndexing.contains(name);
    if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) {
      if (tensor.is_cpu()) Entry("upload", name).add("bytes", bytes_of(tensor)).log();
      wait(name);
    }
    const bool is_here = tensor.device() == c10::Device(kDeviceType, current_device());
    TORCH_CHECK(is_here || (tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !written))),
                "Expected all tensors to be on the same device, but ", name, " got its argument '",
                parameter, "' on ", tensor.device());
  }
}

void log_launch(std::string_view name, std::vector<Operand> operands,
                const std::vector<Operand>& results) {
  for (const Operand& result : results) {
    if (!result.written) operands.push_back({"result", result.tensor, true});
  }
  std::string shapes;
  int64_t bytes = 0;
  for (const auto& [parameter, tensor, written] : operands) {
    if (!is_on_device(tensor)) continue;
    bytes += bytes_of(tensor);
    shapes += c10::str(shapes.empty() ? "" : ", ", "[\"", parameter, "\", \"", tensor.scalar_type(),
                       "\", ", tensor.sizes(), "]");
  }
  if (bytes == 0) return;
  Entry("aten", name)
      .add("bytes", bytes)
      .add("tf32", static_cast<int64_t>(allows_tf32()))
      .add_json("tensors", '[' + shapes + ']')
      .log();
}

// The host's LAPACK rounds by a matrix's address. So each member is done again from a fresh copy,
// and tests can compare layouts bit for bit.
void eigh_by_members(const c10::OperatorHandle& op, torch::jit::Stack& stack, size_t first) {
  const at::Tensor matrices = stack[first].toTensor().clone();
  const std::string triangle = stack[first + 1].toStringRef();
  const bool wants_vectors = stack[first + 2].toBool();
  op.callBoxed(stack);  // which makes the results, or resizes those that `out=` gives
  if (!wants_vectors || matrices.dim() != 3) return;
  for (int64_t i = 0; i < matrices.size(0); ++i) {
    const auto [values, vectors] = at::_linalg_eigh(matrices[i], triangle);
    stack[first].toTensor()[i].copy_(values);
    stack[first + 1].toTensor()[i].copy_(vectors);
  }
}

void call_on_twins(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool skipped) {
  static const auto kGenerator = c10::OptionalType::create(c10::GeneratorType::get());
  const OnHost on_host_now;
  const auto& parameters = op.schema().arguments();
  const size_t first = stack.size() - parameters.size();
  Twins twins(skipped);
  for (size_t i = 0; i < parameters.size(); ++i) {
    c10::IValue& value = stack[first + i];
    if (*parameters[i].type() == *kGenerator) {
      value = skipped ? c10::IValue() : host_generator(value.toOptional<at::Generator>());
    } else if (value.isDevice()) {
      value = at::Device(at::kCPU);
    } else {
      value = map_tensors(value, [&](const at::Tensor& tensor) { return twins.twin_of(tensor); });
    }
  }
  if (!skipped && op.schema().name() == "aten::_linalg_eigh") {
    eigh_by_members(op, stack, first);
  } else {
    op.callBoxed(stack);
  }
  twins.follow();
  for (c10::IValue& result : std::span(stack).subspan(first)) {
    result = map_tensors(result, [&](const at::Tensor& twin) { return twins.original_of(twin); });
  }
}

// A step decides by the norms of large tensors. A tiny one takes it down the usual path: its checks
// pass, and no gradient is zero.
void make_up(const std::vector<Operand>& results) {
  const OnHost on_host_now;
  for (const Operand& result : results) {
    if (is_skipped(result.tensor) || !result.tensor.is_floating_point()) continue;
    on_host(result.tensor).fill_(0x1p-20);
  }
}

std::string_view name_of(const c10::OperatorHandle& op) {
  const std::string_view qualified = op.schema().name();
  return qualified.substr(qualified.rfind(':') + 1);
}

// That of its first tensor on the device, or else the one that it is told to make its result on.
std::optional<c10::Device> device_of(const std::vector<Operand>& operands,
                                     c10::ArrayRef<c10::IValue> arguments) {
  const auto first = std::ranges::find_if(operands, is_on_device, &Operand::tensor);
  if (first != operands.end()) return first->tensor.device();
  const auto* told = std::ranges::find_if(arguments, &c10::IValue::isDevice);
  return told == arguments.end() ? std::nullopt : std::optional(told->toDevice());
}

// Returns the results.
std::vector<Operand> run(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                         const std::vector<Operand>& operands) {
  const bool skipped = std::ranges::any_of(operands, is_skipped, &Operand::tensor);
  std::vector<Operand> results;
  run_once([&] {
    for (const auto& [parameter, tensor, written] : operands) {
      if (!written) access(name_of(op), tensor, Access::kRead);
    }
    call_on_twins(op, stack, skipped);
    results = operands_in(op.schema().returns(), stack);
    for (const auto& [parameter, tensor, written] : operands) {
      if (written) access(name_of(op), tensor, Access::kWrite);  // in the size that it now has
    }
    for (const Operand& result : results) access(name_of(op), result.tensor, Access::kWrite);
  });
  if (skipped) make_up(results);
  return results;
}

// A replay puts the op's new results where the capture's were.
void add_op_to_graph(const c10::OperatorHandle& op, torch::jit::Stack arguments,
                     const std::vector<Operand>& results) {
  // A kernel gets the host's numbers by value. A Python number cannot change, and a copy of it
  // would widen the op to fp64.
  const auto by_value = [](const at::Tensor& own) {
    return own.is_cpu() && !own.unsafeGetTensorImpl()->is_wrapped_number() ? own.clone() : own;
  };
  for (c10::IValue& value : arguments) value = map_tensors(value, by_value);
  add_to_graph([op, arguments, results] {
    torch::jit::Stack stack = arguments;
    const std::vector<Operand> fresh = run(op, stack, operands_in(op.schema().arguments(), stack));
    const OnHost on_host_now;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].written) results[i].tensor.copy_(fresh[i].tensor);
    }
  });
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string_view name = name_of(op);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const std::vector<Operand> operands = operands_in(op.schema().arguments(), *stack);
  const c10::OptionalDeviceGuard guard(device_of(operands, arguments));
  check_devices(name, operands);
  if (kNotLaunching.contains(name)) {
    return call_on_twins(op, *stack, std::ranges::any_of(operands, is_skipped, &Operand::tensor));
  }
  torch::jit::Stack captured = is_capturing() ? arguments.vec() : torch::jit::Stack();
  const std::vector<Operand> results = run(op, *stack, operands);
  if (is_capturing()) add_op_to_graph(op, std::move(captured), results);
  if (settings.logging) log_launch(name, operands, results);
  if (kWaiting.contains(name)) wait(name);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

}  // namespace
}  // namespace emulation
