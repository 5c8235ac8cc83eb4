#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ulpgate/matrix.h"

// The primitives that every formula is lowered to, and the interface of an implementation of them.
namespace ulpgate {

// As in IEEE 754: only not_equal holds for a NaN, and the zeros are equal.
enum class Comparison : std::uint8_t { less, less_equal, equal, not_equal };

// (x - mean) / sqrt(variance + epsilon) * gain + bias over each `group` columns. Unless `centered`,
// the mean is taken as zero and there is no bias.
struct Norm {
  Index group = 0;
  double epsilon = 0;
  bool centered = false;
  Matrix gain = {};  // one row as wide as x, or empty
  Matrix bias = {};  // likewise
};

inline constexpr Index kNoWindow = Index{1} << 40;

// Which keys each query attends to. A row of scores has, head after head, one column for each of keys().
struct Attention {
  Index heads = 1;
  Index head_size = 0;       // of the operand that is not the scores; the softmax does not need it
  Range queries;             // the position of each row
  Index window = kNoWindow;  // position t attends to the keys from t - window to t
  // If positive there are no positions: each row has this many keys, and a score of -inf is a mask.
  Index unordered_keys = 0;

  static Attention unordered(Index row_count, Index key_count) {
    return {1, 0, {0, row_count}, kNoWindow, key_count};
  }
  // The positions that any of the queries attends to.
  [[nodiscard]] Range keys() const {
    if (unordered_keys > 0) return {0, unordered_keys};
    return {std::max<Index>(0, queries.begin - window), queries.end};
  }
  // The keys of one row, counted from the first of keys().
  [[nodiscard]] Range visible(Index row) const {
    if (unordered_keys > 0) return keys();
    const Index t = queries.begin + row;
    return Range{std::max<Index>(0, t - window), t + 1}.shifted(-keys().begin);
  }
  // The columns of the keys or values that a query head reads.
  [[nodiscard]] Range shared_columns(const Matrix& shared, Index head) const {
    const Index first = head / (heads / (shared.cols() / head_size)) * head_size;
    return {first, first + head_size};
  }
};

// The inputs of the `wkv6` recurrence: a row for each token, and the heads side by side.
struct Recurrence {
  Index head_size = 0;
  Matrix key;
  Matrix value;
  Matrix decay;
  Matrix receptance = {};  // empty if only the state is requested
  Matrix bonus = {};       // one row; empty with the receptance
};

// The mean of ln Σ e^logits - logits[target] over rows that arrive in chunks.
class LossSum {
 public:
  virtual ~LossSum() = default;
  virtual void add(const Matrix& logits, std::span<const Index> targets) = 0;
  // One fp32 element; NaN with no rows. Empty if this attempt's precision does not decide the rounding.
  virtual std::optional<Matrix> mean() = 0;
};

// A linear map with its weight bound, for one row.
using PackedGemv = std::function<Matrix(const Matrix& x)>;

// What a formula needs of an interpreter. Under the contract each operator returns its exact result
// rounded once to `format`; the ideal, intervals and emulated hardware interpret the same calls differently.
// Inputs are bf16, fp16 or fp32, or results of the same object. Expressions check shapes; these do not.
class Operators {
 public:
  virtual ~Operators() = default;

  // Where an evaluation keeps its values; null for the host's memory. Each operator's result is in the host's
  // memory if all of its inputs are.
  [[nodiscard]] virtual const Device* get_device() const { return nullptr; }

  // The last step's result. An input with one row is repeated down the result, and a narrower one across it.
  [[nodiscard]] virtual Matrix elementwise(std::span<const Step> steps,
                                           std::span<const Matrix> inputs) const = 0;
  // y[t, n] = Σ_k x[t, k] · weight[n, k]. A sum that is exactly zero is +0, here and below.
  [[nodiscard]] virtual Matrix linear(Format format, const Matrix& x, const Matrix& weight) const = 0;
  // The same for many single rows of `format` and a constant weight. The result may keep as many bytes
  // again as the weight has. Null if it would be no faster.
  [[nodiscard]] virtual PackedGemv prepare_weight(Format /*format*/, const Matrix& /*weight*/) const {
    return nullptr;
  }
  // NaN throughout a group that has a non-finite value. Uncentered, a zero keeps its sign.
  [[nodiscard]] virtual Matrix norm(Format format, const Matrix& x, const Norm& norm) const = 0;
  // Σ x over each `group` columns.
  [[nodiscard]] virtual Matrix sum(Format format, const Matrix& x, Index group) const = 0;
  // sqrt(Σ x²) over each `group` columns; NaN if one is not finite.
  [[nodiscard]] virtual Matrix length(Format format, const Matrix& x, Index group) const = 0;
  // Each head's query times its visible keys, and +0 for the others. `k` has a row for each of
  // keys(); with fewer heads than `q`, each serves a run of query heads.
  [[nodiscard]] virtual Matrix query_key(Format format, const Matrix& q, const Matrix& k,
                                         const Attention& attention) const = 0;
  // Rounds to fp32 and then to `format`. Masked keys get +0; the others NaN if one is not finite.
  [[nodiscard]] virtual Matrix softmax(Format format, const Matrix& scores,
                                       const Attention& attention) const = 0;
  // Σ probs · v over the visible keys. `v` is laid out as `k` is.
  [[nodiscard]] virtual Matrix context(Format format, const Matrix& probs, const Matrix& v,
                                       const Attention& attention) const = 0;
  // Returns y in fp32, or nothing without a receptance, and replaces `state`, which has a row for each
  // key channel and a column for each value channel of its head. An empty state is all +0.
  virtual Matrix wkv(const Recurrence& inputs, Matrix& state) const = 0;
  // Later attempts, counted from 0, work at higher precision.
  [[nodiscard]] virtual std::unique_ptr<LossSum> loss(int attempt) const = 0;

  // These two round nothing, and take operands of one shape. Only an interpreter with opaque elements
  // overrides them.
  [[nodiscard]] virtual Matrix compare(Comparison comparison, const Matrix& a, const Matrix& b) const;
  // `if_true` and `if_false` have one format.
  [[nodiscard]] virtual Matrix select(const Matrix& condition, const Matrix& if_true,
                                      const Matrix& if_false) const;

  // Formulas of one step.
  [[nodiscard]] Matrix apply(Scalar op, Format format, const Matrix& x) const;
  [[nodiscard]] Matrix apply(Scalar op, Format format, const Matrix& a, const Matrix& b) const;
  [[nodiscard]] Matrix cast(Format format, const Matrix& x) const { return apply(Scalar::cast, format, x); }
};

class Expr;
struct FormulaSite;

// An implementation that claims the contract's bits, which is what the gate tests.
class Backend : public Operators {
 public:
  // Such as "avx2".
  [[nodiscard]] virtual std::string get_name() const = 0;
  // The formula that the back end evaluates for a given one. By default, the same.
  [[nodiscard]] virtual Expr compile(const FormulaSite& site) const;
};

// Declares the overrides of every operator that rounds, for a class that implements them all.
#define ULPGATE_OVERRIDE_OPERATORS                                                                  \
  [[nodiscard]] Matrix elementwise(std::span<const Step> steps, std::span<const Matrix> inputs)     \
      const override;                                                                               \
  [[nodiscard]] Matrix linear(Format format, const Matrix& x, const Matrix& weight) const override; \
  [[nodiscard]] Matrix norm(Format format, const Matrix& x, const Norm& norm) const override;       \
  [[nodiscard]] Matrix sum(Format format, const Matrix& x, Index group) const override;             \
  [[nodiscard]] Matrix length(Format format, const Matrix& x, Index group) const override;          \
  [[nodiscard]] Matrix query_key(Format format, const Matrix& q, const Matrix& k,                   \
                                 const Attention& attention) const override;                        \
  [[nodiscard]] Matrix softmax(Format format, const Matrix& scores, const Attention& attention)     \
      const override;                                                                               \
  [[nodiscard]] Matrix context(Format format, const Matrix& probs, const Matrix& v,                 \
                               const Attention& attention) const override;                          \
  Matrix wkv(const Recurrence& inputs, Matrix& state) const override;                               \
  [[nodiscard]] std::unique_ptr<LossSum> loss(int attempt) const override

// Each operator reads those of these that it has.
struct OperatorOptions {
  std::optional<double> epsilon = {};  // norms: 2^-23 for rms_norm, else 1e-5
  Index groups = 1;                    // group_norm
  Index head_size = 0;                 // attention and wkv6; 0 means one head
  std::optional<double> scale = {};    // attention: 1 / sqrt(head_size)
  Index window = kNoWindow;            // attention: position t attends to the keys from t - window to t
  double a = 23;                       // softcap: a · sigmoid((x + b) / c)
  double b = 5;
  double c = 7.5;
  std::optional<Format> format = {};   // of the result: that of the first input, or fp32 for softcap and wkv6
  bool causal = true;                  // attention
  std::optional<double> softcap = {};  // attention: each score s becomes softcap · tanh(s / softcap)
  bool interleaved = true;             // rope: adjacent channels are pairs; otherwise the halves of a head
  bool uses_tanh = false;              // gelu: the tanh approximation. softcap: a · tanh(x / a)
};

// One operator on its own. Inputs have a row for each token, and heads side by side; [...] is optional:
//
//   linear      x, weight [, bias]       weight has a row for each output
//   rms_norm    x [, gain]
//   layer_norm  x [, gain [, bias]]
//   group_norm  x [, gain [, bias]]      over each of `groups` runs of columns
//   softmax     x                        -inf is a mask
//   attention   q, k, v [, mask]         if q has fewer rows, they are the last positions
//   rope        x, cos, sin              cos and sin are one head wide
//   sigmoid, silu, gelu, tanh, relu2, softcap: x
//   wkv6        r, k, v, decay, bonus [, state]    bonus is one row; so is state, as [heads, key, value]
//
// A mask has a row for each query and a column for each key, once or for each run of heads. It is boolean
// (true attends), or is added to the scores.
struct OperatorCall {
  std::string name;
  std::vector<Matrix> inputs;
  OperatorOptions options = {};
};

// The result, with a row for each row of the first input, and on that input's device. Throws Error on an
// unknown name, or on inputs that do not fit the operator.
Matrix run_operator(const Operators& operators, const OperatorCall& call);

}  // namespace ulpgate
