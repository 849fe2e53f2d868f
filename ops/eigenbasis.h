#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace shardopt::ops {

// (basis, order), largest eigenvalue first: a full decomposition, or from `previous` the refresh
// of SOAP (Vyas et al. 2024, arXiv:2409.11321), one power step and a QR decomposition.
std::tuple<at::Tensor, at::Tensor> eigenbasis(const at::Tensor& factor,
                                              const std::optional<at::Tensor>& previous);

// The rest of the refresh, once the ranks have put together power = factor · previous.
std::tuple<at::Tensor, at::Tensor> eigenbasis_from_power(const at::Tensor& power,
                                                         const at::Tensor& previous);

}  // namespace shardopt::ops
