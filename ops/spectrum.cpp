#include "ops/spectrum.h"

#include <ATen/ops/linalg_eigh.h>

#include <limits>

#include "ops/tensors.h"

namespace shardopt::ops {
namespace {

bool all_finite(const at::Tensor& matrices) {
  return max_magnitude(matrices).max().item<double>() < std::numeric_limits<double>::infinity();
}

Spectrum eigh(const at::Tensor& matrices) {
  auto [values, vectors] = at::linalg_eigh(matrices);
  return {std::move(values), std::move(vectors)};
}

// In fp32, LAPACK can fail on finite matrices of very low rank, by an error or by returning NaN.
Spectrum decompose_finite(const at::Tensor& matrices) {
  if (matrices.scalar_type() == at::kDouble) return eigh(matrices);
  try {
    Spectrum spectrum = eigh(matrices);
    if (all_finite(spectrum.vectors)) return spectrum;
  } catch (const c10::LinAlgError&) {  // NOLINT(bugprone-empty-catch): retried below
  }
  const Spectrum precise = eigh(matrices.to(at::kDouble));
  return {precise.values.to(at::kFloat), precise.vectors.to(at::kFloat)};
}

}  // namespace

Spectrum decompose(const at::Tensor& matrices) {
  if (all_finite(matrices)) return decompose_finite(matrices);
  const at::Tensor broken = max_magnitude(matrices).isfinite().logical_not();
  const Spectrum spectrum = decompose_finite(matrices.masked_fill(broken, 0));
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  return {spectrum.values.masked_fill_(broken.squeeze(-1), kNan),
          spectrum.vectors.masked_fill_(broken, kNan)};
}

}  // namespace shardopt::ops
