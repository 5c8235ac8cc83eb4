#include "core/attention.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/layout.h"
#include "core/parallel.h"

namespace ulpgate {
namespace {

constexpr Index kQueriesAtOnce = 64;
constexpr Index kMinSplitKeyCount = 256;

// Some queries, and the run of heads that share one head of keys and values.
struct Block {
  Range rows;
  Range heads;
  Range keys;  // all that these rows see
  Index part_index = 0;
  Index part_count = 1;

  // This block's share of the outputs of its product.
  [[nodiscard]] Range get_part(Range outputs) const {
    return get_block(part_index, ceil_div(outputs.size(), part_count)).shifted(outputs.begin).within(outputs);
  }

  [[nodiscard]] Index size() const { return rows.size() * heads.size(); }
  [[nodiscard]] Index row(Index i) const { return rows.begin + i / heads.size(); }
  [[nodiscard]] Index head(Index i) const { return heads.begin + i % heads.size(); }
};

template <typename Body>
void for_each_attention_block(const Attention& attention, const Matrix& shared, Index queries_at_once,
                              const Body& body) {
  const Index groups = shared.cols() / attention.head_size;
  const Index rows = attention.queries.size();
  // In decoding, whole groups would leave threads idle: three on two threads take as long as four.
  const Index thread_count = get_thread_count();
  const Index part_count = rows == 1 && attention.keys().size() >= kMinSplitKeyCount
                               ? std::min<Index>(4, thread_count / std::gcd(groups, thread_count))
                               : 1;
  parallel_for_each(groups * ceil_div(rows, queries_at_once) * part_count, 1, [&](Index part) {
    const Index task = part / part_count;
    const Range query_rows = get_block(task / groups, queries_at_once).within({0, rows});
    body(Block{query_rows,
               get_block(task % groups, attention.heads / groups),
               {attention.visible(query_rows.begin).begin, attention.visible(query_rows.end - 1).end},
               part % part_count,
               part_count});
  });
}

bool all_finite(const Matrix& x) {
  return x.format() == Format::opaque || std::isfinite(get_max_magnitude(x));
}

// Uninitialized elements of the kind that the operators return.
Matrix result_like(const Operators& operators, Format format, Index rows, Index cols) {
  const Matrix none = Matrix::view(format, 0, 1, nullptr);
  return operators.linear(format, none, none).like(rows, cols);
}

}  // namespace

Matrix query_key_by_linear(const Operators& operators, Format format, const Matrix& q, const Matrix& k,
                           const Attention& attention) {
  const Index keys = attention.keys().size();
  const Index size = attention.head_size;
  Matrix scores = result_like(operators, format, q.rows(), attention.heads * keys);
  const Index element = scores.element_bytes();
  for_each_attention_block(attention, k, kQueriesAtOnce, [&](const Block& block) {
    const Matrix queries =
        q.slice_rows(block.rows).slice_cols({block.heads.begin * size, block.heads.end * size});
    const Range part = block.get_part(block.keys);
    const Matrix products =
        operators.linear(format, queries.reshaped(block.size(), size),
                         k.slice_rows(part).slice_cols(attention.shared_columns(k, block.heads.begin)));
    for (Index i = 0; i < block.size(); ++i) {
      const Range visible = attention.visible(block.row(i));
      const Range computed = visible.within(part);
      std::byte* out = scores.at(block.row(i), block.head(i) * keys);
      std::memcpy(out + computed.begin * element, products.at(i, computed.begin - part.begin),
                  computed.size() * element);
      if (block.part_index > 0) continue;
      std::memset(out, 0, visible.begin * element);
      std::memset(out + visible.end * element, 0, (keys - visible.end) * element);
    }
  });
  return scores;
}

Matrix context_by_linear(const Operators& operators, Format format, const Matrix& probs, const Matrix& v,
                         const Attention& attention) {
  const Index keys = attention.keys().size();
  const Index size = attention.head_size;
  Matrix y = result_like(operators, format, probs.rows(), attention.heads * size);
  const Index element = probs.element_bytes();

  // A masked key gets the weight 0, which keeps it out of the sum unless its value is not finite.
  // Then each query is a block of its own, with no masked key in it.
  const Range seen_by_all = attention.visible(0).within(attention.visible(probs.rows() - 1));
  const bool zero_masks = all_finite(v.slice_rows({0, std::min(keys, seen_by_all.begin)})) &&
                          all_finite(v.slice_rows({seen_by_all.end, keys}));
  for_each_attention_block(attention, v, zero_masks ? kQueriesAtOnce : 1, [&](const Block& block) {
    const Matrix weights = probs.like(block.size(), block.keys.size());
    for (Index i = 0; i < block.size(); ++i) {
      const Range visible = attention.visible(block.row(i));
      const Range local_keys = visible.shifted(-block.keys.begin);
      std::memset(weights.at(i), 0, local_keys.begin * element);
      std::memcpy(weights.at(i, local_keys.begin),
                  probs.at(block.row(i), block.head(i) * keys + visible.begin), local_keys.size() * element);
      std::memset(weights.at(i, local_keys.end), 0, (weights.cols() - local_keys.end) * element);
    }
    const Range part = block.get_part({0, size});
    if (part.size() == 0) return;
    const Matrix channels =
        transpose_matrix(v.slice_rows(block.keys)
                             .slice_cols(part.shifted(attention.shared_columns(v, block.heads.begin).begin)));
    const Matrix sums = operators.linear(format, weights, channels);
    for (Index i = 0; i < block.size(); ++i)
      std::memcpy(y.at(block.row(i), block.head(i) * size + part.begin), sums.at(i),
                  part.size() * y.element_bytes());
  });
  return y;
}

}  // namespace ulpgate
