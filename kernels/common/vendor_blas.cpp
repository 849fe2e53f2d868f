#include "kernels/common/vendor_blas.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/util/accumulate.h>

#include "kernels/common/ranges.h"
#include "kernels/precision.h"

namespace shardopt::kernels::vendor {
namespace {

// Eight strips compute 9/16 of a square, against the triangle's 8/16.
constexpr int64_t kStrips = 8;
constexpr int64_t kStripAlignment = 64;

// (batch, rows, cols): a view where the strides allow it, and otherwise a copy.
at::Tensor flatten(const Unfolding& x) {
  const Unfolding upright = x.transposed ? x.t() : x;
  const at::Tensor flat =
      x.tensor.movedim(x.dim, x.batch_dims)
          .reshape({c10::multiply_integers(x.batch()), upright.rows(), upright.cols()});
  return x.transposed ? flat.mT() : flat;
}

at::Tensor flatten_like(const Unfolding& x, const at::Tensor& flat_out, bool as_bf16 = false) {
  return flatten(x)
      .to(as_bf16 ? at::kBFloat16 : flat_out.scalar_type())
      .expand({flat_out.size(0), -1, -1});
}

void write_back(const Unfolding& x, const at::Tensor& flat) {
  if (flat.is_alias_of(x.tensor)) return;
  const at::Tensor moved = x.tensor.movedim(x.dim, x.batch_dims);
  moved.copy_((x.transposed ? flat.mT() : flat).reshape(moved.sizes()));
}

at::Tensor block(const at::Tensor& flat, Structure structure, Range rows, Range cols) {
  at::Tensor view = flat.slice(1, rows.begin, rows.end).slice(2, cols.begin, cols.end);
  if (holds_all(structure, rows, cols)) return view;
  const int64_t diagonal = rows.begin - cols.begin;
  return structure == Structure::kLower ? view.tril(diagonal) : view.triu(diagonal);
}

template <class T>
StripBlend<T> describe(const at::Tensor& strip, Range rows, Range cols, const at::Tensor& out,
                       Structure structure, const Blend& blend) {
  return {.strip = strip.const_data_ptr<T>(),
          .batch = strip.size(0),
          .rows = rows.size(),
          .cols = cols.size(),
          .first_row = rows.begin,
          .first_col = cols.begin,
          .out = out.mutable_data_ptr<T>(),
          .batch_stride = out.stride(0),
          .row_stride = out.stride(1),
          .col_stride = out.stride(2),
          .structure = structure,
          .alpha = static_cast<T>(blend.alpha),
          .beta = static_cast<T>(blend.beta),
          .weight = blend.weight.defined() ? blend.weight.const_data_ptr<T>() : nullptr,
          .gate = blend.gate.defined() ? blend.gate.const_data_ptr<int64_t>() : nullptr};
}

}  // namespace

void multiply(const Unfolding& out, const Unfolding& left, const Unfolding& right,
              const Blend& blend, const Strips& strips) {
  const at::Tensor flat_out = flatten(out);
  const Precision precision =
      flat_out.scalar_type() == at::kFloat ? PrecisionScope::current() : Precision::kAmbient;
  const bool as_bf16 = precision == Precision::kBf16;
  const auto multiply_into = [&](const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                                 double alpha, double beta) {
    if (precision == Precision::kAmbient) {
      target.baddbmm_(a, b, beta, alpha);
    } else {
      call_gemm(target, a, b, alpha, beta, strips.gemm);
    }
  };
  const at::Tensor flat_left = flatten_like(left, flat_out, as_bf16);
  const bool is_gram = left.tensor.is_same(right.tensor) && left.dim == right.dim &&
                       left.transposed != right.transposed;
  const at::Tensor flat_right = is_gram ? flat_left.mT() : flatten_like(right, flat_out, as_bf16);
  Blend typed = blend;
  if (blend.weight.defined()) typed.weight = blend.weight.to(flat_out.scalar_type());

  const Range all_rows{0, out.rows()};
  const bool has_half = out.structure != Structure::kDense || left.structure != Structure::kDense;
  const int64_t even = all_rows.pieces(kStrips * kStripAlignment) * kStripAlignment;
  const int64_t height = has_half ? std::max(strips.min_rows, even) : out.rows();

  for (int64_t index = 0; index < all_rows.pieces(height); ++index) {
    const Range rows = all_rows.piece(index, height);
    const Range cols = held_columns(out.structure, rows, {0, out.cols()});
    const Range depth = needed_depth(left.structure, right.structure, rows, cols, {0, left.cols()});
    const at::Tensor a = block(flat_left, left.structure, rows, depth);
    const at::Tensor b = block(flat_right, right.structure, depth, cols);
    if (out.structure == Structure::kDense && !blend.weight.defined() && !blend.gate.defined()) {
      multiply_into(block(flat_out, out.structure, rows, cols), a, b, blend.alpha, blend.beta);
      continue;
    }
    const at::Tensor strip = flat_out.new_empty({flat_out.size(0), rows.size(), cols.size()});
    multiply_into(strip, a, b, 1, 0);
    if (strip.scalar_type() == at::kFloat) {
      strips.blend_float(describe<float>(strip, rows, cols, flat_out, out.structure, typed));
    } else {
      strips.blend_double(describe<double>(strip, rows, cols, flat_out, out.structure, typed));
    }
  }
  write_back(out, flat_out);
}

void multiply_dense(const Unfolding& out, const Unfolding& left, const Unfolding& right) {
  at::Tensor flat_out = flatten(out);
  at::bmm_out(flat_out, flatten_like(left, flat_out), flatten_like(right, flat_out));
  write_back(out, flat_out);
}

void solve(const Unfolding& x, const Unfolding& lower) {
  at::Tensor flat = flatten(x);
  at::linalg_solve_triangular_out(flat, flatten_like(lower, flat), flat, /*upper=*/false);
  write_back(x, flat);
}

at::Tensor squared_row_norms(const Unfolding& x) {
  // A last dimension of one gives a vector something to reduce: an empty list would mean all.
  const at::Tensor padded = x.tensor.unsqueeze(-1);
  at::DimVector others;
  for (int64_t dim = x.batch_dims; dim < padded.dim(); ++dim) {
    if (dim != x.dim) others.push_back(dim);
  }
  return at::linalg_vector_norm(padded, 2, others).square_();
}

}  // namespace shardopt::kernels::vendor
