// cuBLAS through ATen, and our own kernels for the fused passes, all on the current stream. The
// ops have already made the tensors' device the current one.
#include "kernels/backend.h"

#include <ATen/Dispatch.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/common/vendor_blas.h"
#include "kernels/cuda/passes.h"

namespace shardopt::kernels::cuda {
namespace {

template <class T>
void launch_blend(const StripBlend<T>& pass) {
  C10_CUDA_CHECK(blend_strip(pass, c10::cuda::getCurrentCUDAStream()));
}

constexpr vendor::Strips kStrips{
    .min_rows = 512, .blend_float = launch_blend<float>, .blend_double = launch_blend<double>};

class CudaBackend final : public Backend {
 public:
  void multiply(const Unfolding& out, const Unfolding& left, const Unfolding& right,
                const Blend& blend) const override {
    vendor::multiply(out, left, right, blend, kStrips);
  }

  void solve(const Unfolding& x, const Unfolding& lower) const override { vendor::solve(x, lower); }

  [[nodiscard]] at::Tensor squared_row_norms(const Unfolding& x) const override {
    return vendor::squared_row_norms(x);
  }

  void difference_and_sum(const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& scale) const override {
    if (a.numel() == 0) return;
    AT_DISPATCH_FLOATING_TYPES(a.scalar_type(), "shardopt_difference_and_sum", [&] {
      C10_CUDA_CHECK(
          cuda::difference_and_sum(a.mutable_data_ptr<scalar_t>(), b.mutable_data_ptr<scalar_t>(),
                                   scale.const_data_ptr<scalar_t>(), a.numel(),
                                   a.numel() / scale.numel(), c10::cuda::getCurrentCUDAStream()));
    });
  }

  void for_each_group(int64_t count, int64_t /*elements*/,
                      c10::function_ref<void(Range)> run) const override {
    run({0, count});
  }

  void for_each_small(int64_t count, c10::function_ref<void(int64_t)> run) const override {
    for (int64_t index = 0; index < count; ++index) run(index);
  }

  void run_pass(const UpdatePass& pass, int64_t count) const override {
    C10_CUDA_CHECK(cuda::run_pass(pass, count, c10::cuda::getCurrentCUDAStream()));
  }
};

const CudaBackend kBackend;
const bool kRegistered = register_backend(c10::DeviceType::CUDA, kBackend);

}  // namespace
}  // namespace shardopt::kernels::cuda
