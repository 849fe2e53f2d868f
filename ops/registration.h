// Each op's file registers itself. Public ops go in `shardopt`. The parts of them that sharding
// rules run between collectives go in `shardopt_local`, which is private.
#pragma once

#include <torch/library.h>

#include <string>

namespace shardopt::ops {

// Defines the schema, with what every op needs from autograd, and returns the op's name.
std::string define_schema(torch::Library& library, const char* schema);

// One function serves every device, and is the fake kernel too: given meta tensors, it checks its
// arguments and allocates its results, and stops there.
template <auto kFunction>
void define(torch::Library& library, const char* schema) {
  const std::string name = define_schema(library, schema);
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(kFunction)));
  }
}

}  // namespace shardopt::ops
