// Each rounding here is one that Transformers' eager code makes.

#include <cmath>
#include <numbers>

#include "core/formulas.h"
#include "models/common/model_builder.h"
#include "models/llama/config.h"
#include "models/llama/llama.h"

namespace ulpgate::llama {
namespace {

// PyTorch divides a number by a tensor as a reciprocal and a product.
Expr divide_number(double numerator, const Expr& x) {
  return to_fp32(to_fp32(constant(1) / x) * constant(numerator));
}

// Wavelengths that are short beside the original context keep their frequency, long ones have it divided
// by the factor, and those between are interpolated.
Expr scale_as_llama3(const Expr& frequencies, const RopeScaling& scaling) {
  constexpr Rounding f = to_fp32;
  const auto& [type, factor, low, high, context_length, divisors] = scaling;
  const Expr wavelength = divide_number(2 * std::numbers::pi, frequencies);
  const Expr fraction =
      f(f(divide_number(context_length, wavelength) - constant(low)) / constant(high - low));
  const Expr blend =
      f(f(f(f(constant(1) - fraction) * frequencies) / constant(factor)) + f(fraction * frequencies));
  const Expr is_short = compare(wavelength, Comparison::less, constant(context_length / high));
  const Expr is_long = compare(constant(context_length / low), Comparison::less, wavelength);
  return select(is_long, f(frequencies / constant(factor)), select(is_short, frequencies, blend));
}

// 1 / base^(2i / D), for each pair i of a head's D channels.
Expr make_rope_frequencies(const Config& c) {
  const Matrix exponents = Matrix::generate(Format::fp32, 1, c.head_size / 2, [&](Index, Index i) {
    return static_cast<float>(2 * i) / static_cast<float>(c.head_size);
  });
  const Expr powers = to_fp32(pow(constant(c.rope_base), literal("2i/D", exponents, {exponents.cols()})));
  Expr frequencies = to_fp32(constant(1) / powers);
  if (const std::vector<double>& divisors = c.rope_scaling.divisors; !divisors.empty())
    frequencies = to_fp32(
        frequencies / literal(kRopeDivisorsField, Matrix::of(Format::fp32, divisors), {exponents.cols()}));
  if (c.rope_scaling.type == "llama3") return scale_as_llama3(frequencies, c.rope_scaling);
  return c.rope_scaling.type == "linear" ? to_fp32(frequencies / constant(c.rope_scaling.factor))
                                         : frequencies;
}

class Builder : ModelBuilder {
 public:
  Builder(const Checkpoint& checkpoint, const Config& config)
      : ModelBuilder(checkpoint,
                     {config.model_type, config.dtype, config.vocabulary_size, config.layer_count}),
        c_(config) {}

  Model build() && {
    const Expr rows = gather(b(read_stored(kEmbedding)), token_ids());
    const Expr scale = b(constant(std::sqrt(static_cast<double>(c_.hidden_size))));
    Expr x = add_stage("embed", c_.is_gemma() ? b(rows * scale) : rows);
    add_rope_tables();
    for (layer_ = 0; layer_ < c_.layer_count; ++layer_) x = add_layer(x);

    x = add_final_norm(normalize(x, "model.norm"));
    Expr logits = b(linear(x, b(read_stored(checkpoint_.tensors.contains(kHead) ? kHead : kEmbedding))));
    if (c_.logit_softcap)
      logits = tanh_softcap(add_raw_logits(logits, /*is_rounding_required=*/false), *c_.logit_softcap);
    add_stage("loss", loss(add_logits(logits)));
    return std::move(model_);
  }

 private:
  [[nodiscard]] std::string get_module_name(std::string_view name) const {
    return format_text("model.layers.{}.{}", layer_, name);
  }

  [[nodiscard]] Expr project(const Expr& x, std::string_view name, bool has_bias) const {
    const std::string module = get_module_name(name);
    return b(
        linear(x, b(read_stored(module + ".weight")), has_bias ? b(read_stored(module + ".bias")) : Expr()));
  }

  // Llama rounds before it applies the gain, and Gemma only after.
  [[nodiscard]] Expr normalize(const Expr& x, const std::string& module) const {
    const Expr stored = read_stored(module + ".weight");
    if (!c_.is_gemma()) return b(b(stored) * b(rms_norm(x, c_.epsilon)));
    return b(rms_norm(x, c_.epsilon, c_.has_gain_offset ? f(constant(1) + b(stored)) : f(stored)));
  }

  Expr add_norm(std::string_view role, const Expr& x, std::string_view name) {
    return add_stage(role, normalize(x, get_module_name(name)));
  }

  // Channels i and i + D/2 are a pair. The stage of the sine has no signs, as in Transformers.
  void add_rope_tables() {
    const Expr frequencies = make_rope_frequencies(c_);
    const Expr angle = add_stage("rope.angle", rope_angles(concat({frequencies, frequencies}, 0)));
    cos_ = add_stage("rope.cos", b(f(cos(angle))));
    const Matrix signs = Matrix::generate(b.format, 1, c_.head_size, [&](Index, Index channel) {
      return channel < c_.head_size / 2 ? -1.0 : 1.0;
    });
    signed_sin_ = b(add_stage("rope.sin", b(f(sin(angle)))) * literal("(-1, ..., +1, ...)", signs));
  }

  Expr add_layer(const Expr& input) {
    Expr attended = add_attention_block(add_norm("attn.norm", input, "input_layernorm"));
    if (c_.is_gemma()) attended = add_norm("attn.post_norm", attended, "post_attention_layernorm");
    const Expr mid = add_stage("mid", b(input + attended));
    Expr y = add_mlp(
        add_norm("mlp.norm", mid, c_.is_gemma() ? "pre_feedforward_layernorm" : "post_attention_layernorm"));
    if (c_.is_gemma()) y = add_norm("mlp.post_norm", y, "post_feedforward_layernorm");
    return add_layer_output(b(mid + y));
  }

  Expr add_attention_block(const Expr& x) {
    const auto add_heads = [&](const std::string& letter, Index head_count) {
      return add_stage("attn." + letter, project(x, "self_attn." + letter + "_proj", c_.has_qkv_bias),
                       {head_count, c_.head_size});
    };
    Expr q = add_heads("q", c_.head_count);
    Expr k = add_heads("k", c_.kv_head_count);
    const Expr v = add_heads("v", c_.kv_head_count);
    if (c_.has_qk_norm()) {
      q = add_norm("attn.q_norm", q, "self_attn.q_norm");
      k = add_norm("attn.k_norm", k, "self_attn.k_norm");
    }
    q = add_stage("attn.q_rope", rope(q, cos_, signed_sin_, c_.head_size / 2));
    k = add_stage("attn.k_rope", rope(k, cos_, signed_sin_, c_.head_size / 2));
    const Expr y = add_attention(q, k, v, c_.windows[layer_], [&](const Expr& products) {
      const Expr scores = b(products * constant(c_.attention_scale));
      return c_.attention_softcap ? tanh_softcap(scores, *c_.attention_softcap) : scores;
    });
    return add_stage("attn.out", project(flatten_rows(y), "self_attn.o_proj", c_.has_output_bias));
  }

  Expr add_mlp(const Expr& x) {
    const Scalar function = c_.activation == "silu"   ? Scalar::silu
                            : c_.activation == "gelu" ? Scalar::gelu
                                                      : Scalar::gelu_tanh;
    const Expr gate = add_stage("mlp.gate", project(x, "mlp.gate_proj", c_.has_mlp_bias));
    const Expr up = add_stage("mlp.up", project(x, "mlp.up_proj", c_.has_mlp_bias));
    const Expr act = add_stage("mlp.act", b(b(apply(function, {gate})) * up));
    return add_stage("mlp.down", project(act, "mlp.down_proj", c_.has_mlp_bias));
  }

  const Config& c_;
  Expr cos_;
  Expr signed_sin_;
};

}  // namespace

Model build_model(const Checkpoint& checkpoint, const RunOptions& options) {
  return Builder(checkpoint, read_config(checkpoint, options)).build();
}

}  // namespace ulpgate::llama
