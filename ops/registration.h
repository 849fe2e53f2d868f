// Each op's file registers itself. Public ops go in `shardopt`. Those that only ever see one rank's
// tensors go in `shardopt_local`, which is private: the parts of an op that a sharding rule runs
// between collectives, and the optimizers' steps.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace shardopt::ops {

// Defines the schema, with what every op needs from autograd, and returns the op's name.
std::string define_schema(torch::Library& library, const char* schema,
                          const std::vector<at::Tag>& tags = {});

// One function serves every device, and is the fake kernel too: given meta tensors, it checks its
// arguments and allocates its results, and stops there.
template <auto kFunction>
void define(torch::Library& library, const char* schema, std::vector<at::Tag> tags = {}) {
  tags.push_back(at::Tag::pt2_compliant_tag);
  const std::string name = define_schema(library, schema, tags);
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(kFunction)));
  }
}

// An optimizer's step reads its data to decide what to do, so it has no fake kernel.
template <auto kFunction>
void define_step(torch::Library& library, const char* schema) {
  library.impl(define_schema(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kFunction)));
}

}  // namespace shardopt::ops
