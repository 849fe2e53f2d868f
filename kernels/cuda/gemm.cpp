// cuBLAS is called directly, since ATen takes a product's precision from a global setting.
#include "kernels/cuda/gemm.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/util/TypeCast.h>

#include "kernels/precision.h"

namespace shardopt::kernels::cuda {
namespace {

void check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS,
              "shardopt: cuBLAS failed: ", cublasGetStatusString(status));
}

cudaDataType type_of(const vendor::GemmOperand& x) {
  return x.tensor.scalar_type() == at::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

cublasOperation_t operation_of(const vendor::GemmOperand& x) {
  return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

int narrowed(int64_t size) {
  return c10::checked_convert<int>(size, "cuBLAS's int");
}

}  // namespace

void gemm(const vendor::GemmCall& call) {
  // This thread's handle, on the current stream. Torch's TF32 setting is its math mode.
  cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
  cublasMath_t ambient = CUBLAS_DEFAULT_MATH;
  check(cublasGetMathMode(handle, &ambient));
  check(cublasSetMathMode(handle, CUBLAS_DEFAULT_MATH));
  const bool tf32 = PrecisionScope::current() == Precision::kTf32;
  const auto alpha = static_cast<float>(call.alpha);
  const auto beta = static_cast<float>(call.beta);
  const auto& [a, b, c] = std::tie(call.a, call.b, call.c);
  const cublasStatus_t status = cublasGemmStridedBatchedEx(
      handle, operation_of(a), operation_of(b), narrowed(call.m), narrowed(call.n),
      narrowed(call.k), &alpha, a.tensor.const_data_ptr(), type_of(a), narrowed(a.leading),
      a.batch_stride, b.tensor.const_data_ptr(), type_of(b), narrowed(b.leading), b.batch_stride,
      &beta, c.tensor.mutable_data_ptr(), CUDA_R_32F, narrowed(c.leading), c.batch_stride,
      narrowed(call.batch), tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
      CUBLAS_GEMM_DEFAULT);
  check(cublasSetMathMode(handle, ambient));
  check(status);
}

}  // namespace shardopt::kernels::cuda
