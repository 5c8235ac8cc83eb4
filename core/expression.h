#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/node.h"
#include "core/tensor_view.h"

// What a model's formulas need beyond ulpgate/formula.h: weights, and values with a token axis.
namespace ulpgate {

inline constexpr Rounding to_int64{Format::int64};

// Leaves.

// A tensor of a checkpoint, in its own shape or viewed in another.
Expr weight(const Tensor& tensor, std::optional<Shape> shape = {});
Expr literal(std::string name, const TensorView& values);
// int64, for gather.
Expr make_index_literal(std::span<const Index> indices);
// Shape [T, columns].
Expr token_rows(std::string name, const Matrix& values);
Expr zeros(Format format, Shape shape = {});
// Both are int64 [T].
Expr token_ids();
Expr positions(Index first = 0);
// bool [T, 1, keys]. Attention reads its band, and never materializes it.
Expr causal_mask(KeyBand band = {});
// Shape [T, n, keys], from a row of n · band.key_count values for each token.
Expr key_rows(std::string name, const Matrix& values, KeyBand band);

// Data movement.

// Splits the last axis into [..., size].
Expr split_heads(const Expr& x, Index size);
// Merges all axes but the first.
Expr flatten_rows(const Expr& x);
// In each block of 2·distance elements of the last axis, swaps the two halves.
Expr swap_pairs(const Expr& x, Index distance);
// The previous token's value; +0 at the first token.
Expr previous(const Expr& x);

// Arithmetic.

// From q [T, heads, D] and k [T, key heads, D] to [T, heads, keys].
Unrounded query_key(const Expr& q, const Expr& k, const Expr& mask);
Unrounded context(const Expr& probabilities, const Expr& v);
// These three are fp32 by definition.
Expr wkv(const Expr& receptance, const Expr& key, const Expr& value, const Expr& decay, const Expr& bonus,
         const Expr& initial_state = {});
Expr wkv_state(const Expr& key, const Expr& value, const Expr& decay);
Expr loss(const Expr& logits);

}  // namespace ulpgate
