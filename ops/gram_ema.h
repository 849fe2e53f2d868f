#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

// factor ← lerp(factor, G₍dim₎ G₍dim₎ᵀ, weight).
void gram_ema_(const at::Tensor& factor, const at::Tensor& grad, int64_t dim,
               const at::Tensor& weight);
void gram_ema_number_(const at::Tensor& factor, const at::Tensor& grad, int64_t dim, double weight);

// block ← lerp(block, L₍dim₎ R₍dim₎ᵀ, weight): the rows and columns of a factor that one rank
// holds.
void gram_block_ema_(const at::Tensor& block, const at::Tensor& left, const at::Tensor& right,
                     int64_t dim, const at::Tensor& weight);

}  // namespace shardopt::ops
