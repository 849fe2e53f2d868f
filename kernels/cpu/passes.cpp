// Plain loops, which the compiler vectorises once for each instruction set; the loader picks one.
#include "kernels/cpu/passes.h"

#if defined(__x86_64__) && !defined(__clang__)
#define SHARDOPT_CLONED [[gnu::target_clones("default", "avx2", "avx512f")]]
#else
#define SHARDOPT_CLONED
#endif

namespace shardopt::kernels::cpu {
namespace {

// `pass` is a copy, so that the compiler knows that its own writes do not change it.
template <class Pass>
SHARDOPT_CLONED void loop(const Pass pass, const Range span) {
#pragma omp simd
  for (int64_t i = span.begin; i < span.end; ++i) pass(i);
}

}  // namespace

void run_span(const UpdatePass& pass, Range span) {
  std::visit([&](const auto& chosen) { loop(chosen, span); }, pass);
}

}  // namespace shardopt::kernels::cpu
