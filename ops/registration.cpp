#include "ops/registration.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace shardopt::ops {
namespace {

// The kernels write through raw pointers, so autograd has to be told. This runs before a DTensor
// is unwrapped, and so bumps the version of the tensor that the user holds.
void bump_first_argument(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const c10::IValue& first = (*stack)[stack->size() - op.schema().arguments().size()];
  const auto written = first.isTensor() ? std::vector{first.toTensor()} : first.toTensorVector();
  for (const at::Tensor& tensor : written) {
    TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled(), op.schema().name(),
                ": cannot update an inference tensor outside inference mode; pass a clone");
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const at::Tensor& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

std::string define_schema(torch::Library& library, const char* schema) {
  const c10::FunctionSchema parsed = torch::schema(schema);
  const std::string name = c10::toString(parsed.operator_name());
  library.def(schema, {at::Tag::pt2_compliant_tag});
  const auto set = [&](c10::DispatchKey key, torch::CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  if (parsed.is_mutable()) {  // these return nothing, so there is nothing to differentiate
    set(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
    set(c10::DispatchKey::ADInplaceOrView,
        torch::CppFunction::makeFromBoxedFunction<bump_first_argument>());
  } else {
    set(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  }
  return name;
}

}  // namespace shardopt::ops
