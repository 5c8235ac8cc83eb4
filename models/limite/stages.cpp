#include <cmath>

#include "core/formulas.h"
#include "models/common/model_builder.h"
#include "models/limite/limite.h"

namespace ulpgate::limite {
namespace {

constexpr double kNormEpsilon = 0x1p-23;

class Builder : ModelBuilder {
 public:
  Builder(const Checkpoint& checkpoint, const Config& config, Format dtype)
      : ModelBuilder(checkpoint, {"limite", dtype, config.vocabulary_size, config.layer_count,
                                  config.vocabulary_size - config.tokenizer_vocabulary_size}),
        c_(config) {}

  Model build() && {
    const Expr embedding = b(read_stored(kEmbedding));
    history_.push_back(
        add_stage("embed_norm", normalize(add_stage("embed", gather(embedding, token_ids())))));
    if (!c_.ve_layers.empty()) add_value_embedding();
    add_rope_tables();
    for (layer_ = 0; layer_ < c_.layer_count; ++layer_) history_.push_back(add_layer());

    const Expr x = add_final_norm(normalize(history_.back()));
    const Rounding head = c_.is_oracle_exact ? b : f;
    const Expr raw = add_raw_logits(head(linear(x, embedding)), /*is_rounding_required=*/true);
    add_stage("loss", loss(add_logits(softcap(raw, c_.softcap))));
    return std::move(model_);
  }

 private:
  [[nodiscard]] Expr read_layer_tensor(const std::string& name) const {
    return read_stored(format_text("model.layers.{}.{}", layer_, name));
  }
  // Every tensor but xsa_alpha is rounded to the run's format before use.
  [[nodiscard]] Expr load(const std::string& name) const { return b(read_layer_tensor(name)); }
  [[nodiscard]] Expr fold_scale(const std::string& scale, const Expr& matrix) const {
    return has_folded_scales_ ? matrix : b(load("self_attn." + scale) * matrix);
  }
  [[nodiscard]] Expr normalize(const Expr& x) const { return b(rms_norm(x, kNormEpsilon)); }

  void add_value_embedding() {
    const Expr row =
        split_heads(gather(b(read_stored("model.value_embeds.weight")), token_ids()), c_.ve_size);
    Expr heads = slice(row, 1, {0, c_.kv_head_count});
    if (c_.ve_size < c_.head_size)
      heads = concat({heads, zeros(b.format, {kTokenAxis, c_.kv_head_count, c_.head_size - c_.ve_size})}, -1);
    value_embed_ = add_stage("value_embed", heads);
  }

  void add_rope_tables() {
    Expr frequencies = repeat(make_rope_frequencies(c_.rope_base, c_.rope_pair_count), 0, 2);
    if (frequencies->width < c_.head_size)
      frequencies = concat({frequencies, zeros(Format::fp32, {c_.head_size - frequencies->width})}, 0);
    const Expr angle = add_stage("rope.angle", rope_angles(frequencies));
    const Expr signs =
        literal("(+1, -1, ...)", Matrix::generate(b.format, 1, c_.head_size, [](Index, Index channel) {
                  return channel % 2 == 0 ? 1.0 : -1.0;
                }));
    cos_ = add_stage("rope.cos", b(f(cos(angle))));
    sin_ = add_stage("rope.sin", b(b(f(sin(angle))) * signs));
  }

  // Returns the layer's output.
  Expr add_layer() {
    Expr attention_input = history_.back();
    Expr residual = history_.back();
    if (c_.taps.contains(layer_)) {
      const Expr normed = add_stage("mudd.norm", normalize(history_.back()));
      const Expr hidden = add_stage("mudd.hidden", b(linear(normed, b(read_stored("model.mudd.dense1")))));
      const Expr act = add_stage("mudd.act", b(gelu(hidden)));
      attention_input = add_mudd_mix("mudd.attn", "", act);
      if (c_.has_mudd_mlp) residual = add_mudd_mix("mudd.resid", "_mlp", act);
    }
    const Expr attended = add_attention_block(add_stage("attn.norm", normalize(attention_input)));
    const Expr mid = add_stage("mid", mix_branch("attn", residual, attended));
    return add_layer_output(mix_branch("mlp", mid, add_mlp(add_stage("mlp.norm", normalize(mid)))));
  }

  [[nodiscard]] Expr mix_branch(const std::string& name, const Expr& residual, const Expr& branch) const {
    return b(b(load("resid_lambda_" + name) * residual) + b(load("post_lambda_" + name) * branch));
  }

  Expr add_mudd_mix(const std::string& role, const std::string& suffix, const Expr& act) {
    const Expr all_layers = read_stored("model.mudd.dense2" + suffix,
                                        Shape{c_.layer_count * c_.mudd_tap_count, c_.mudd_hidden_size});
    const Expr dense = b(slice(all_layers, 0, get_block(layer_, c_.mudd_tap_count)));
    const Expr bias = b(slice(read_stored("model.mudd.bias" + suffix), 0, get_block(layer_, 1)));
    const Expr dot = add_stage(role + "_dot", b(linear(act, dense)));
    Expr mix;
    for (Index n = 0; n < c_.mudd_tap_count; ++n) {
      const Expr coefficient = b(slice(dot, 1, {n, n + 1}) + slice(bias, 1, {n, n + 1}));
      const Expr term = b(coefficient * history_[c_.taps.at(layer_)[n]]);
      mix = n == 0 ? term : b(mix + term);
    }
    return add_stage(role + "_mix", mix, {}, {.feature = "a MUDD layer"});
  }

  // Ports often dump q, k and v separately. Where no value embedding is added, attn.v is the third.
  [[nodiscard]] std::vector<StagePart> list_projection_parts() const {
    const std::string prefix = format_text("layers.{}.attn.", layer_);
    std::vector<StagePart> parts = {{{prefix + "q", prefix + "q_proj"}, {c_.head_count, c_.head_size}},
                                    {{prefix + "k", prefix + "k_proj"}, {c_.kv_head_count, c_.head_size}},
                                    {{prefix + "v0", prefix + "v_proj"}, {c_.kv_head_count, c_.head_size}}};
    if (!c_.ve_layers.contains(layer_)) parts.back().names.push_back(prefix + "v");
    return parts;
  }

  Expr add_attention_block(const Expr& x) {
    const Range k_columns = get_block(0, c_.kv_head_count * c_.head_size).shifted(c_.hidden_size);
    const Expr projections = concat(
        {load("self_attn.q_proj.weight"), load("self_attn.k_proj.weight"), load("self_attn.v_proj.weight")},
        0);
    const Expr qkv = add_stage("attn.qkv", b(linear(x, fold_scale("qkv_scale", projections))), {},
                               {.parts = list_projection_parts()});
    const Expr v = add_values(x, slice(qkv, 1, k_columns.shifted(k_columns.size())));
    Expr q =
        add_stage("attn.q_norm", normalize(split_heads(slice(qkv, 1, {0, c_.hidden_size}), c_.head_size)));
    Expr k = add_stage("attn.k_norm", normalize(split_heads(slice(qkv, 1, k_columns), c_.head_size)));

    const bool is_local = !c_.global_layers.contains(layer_);
    if (is_local) {
      q = add_stage("attn.q_rope", rope(q, cos_, sin_, 1));
      k = add_stage("attn.k_rope", rope(k, cos_, sin_, 1));
    }
    Expr y = add_attention(q, k, v, is_local ? c_.window : kNoWindow,
                           [&](const Expr& products) { return b(products * constant(c_.attention_scale)); });

    if (c_.xsa_layers.contains(layer_)) y = add_xsa(y, v);
    if (c_.gate_channel_count > 0) {
      const Expr logit = add_stage(
          "attn.gate_logit", b(linear(slice(x, 1, {0, c_.gate_channel_count}), load("self_attn.attn_gate"))));
      y = add_stage("attn.gated", b(y * unsqueeze(b(constant(2) * b(sigmoid(logit))), -1)));
    }
    return add_stage("attn.out",
                     b(linear(flatten_rows(y), fold_scale("o_scale", load("self_attn.o_proj.weight")))));
  }

  Expr add_values(const Expr& x, const Expr& projected) {
    if (!c_.ve_layers.contains(layer_))
      return add_stage("attn.v", projected, {c_.kv_head_count, c_.head_size});
    const Expr gate_weight = slice(load("self_attn.ve_gate"), 0, {0, c_.kv_head_count});
    const Expr logit =
        add_stage("attn.ve_logit", b(linear(slice(x, 1, {0, c_.ve_gate_channel_count}), gate_weight)), {},
                  {.feature = "a value embedding layer"});
    const Expr gate = b(constant(c_.ve_gate_scale) * b(sigmoid(logit)));
    return add_stage("attn.v",
                     b(split_heads(projected, c_.head_size) + b(unsqueeze(gate, -1) * value_embed_)));
  }

  // Subtracts from each head's context a fraction of its component along the token's own value.
  Expr add_xsa(const Expr& y, const Expr& v) {
    const Expr divisor = max(f(length(v)), constant(c_.xsa_epsilon));
    const Expr unit =
        repeat(add_stage("attn.v_unit", f(v / unsqueeze(divisor, -1))), 1, c_.head_count / c_.kv_head_count);
    const Expr dot = add_stage("attn.xsa_dot", f(sum(f(y * unit))));
    const Expr alpha = f(tanh(f(read_layer_tensor("self_attn.xsa_alpha"))));
    return add_stage("attn.xsa", b(y - b(f(unsqueeze(f(alpha * dot), -1) * unit))));
  }

  Expr add_mlp(const Expr& x) {
    const Expr gate =
        c_.is_swiglu ? add_stage("mlp.gate", b(linear(x, load("mlp.gate_proj.weight")))) : Expr();
    const Expr up = add_stage("mlp.up", b(linear(x, load("mlp.up_proj.weight"))));
    const Expr act = add_stage("mlp.act", c_.is_swiglu ? b(b(silu(gate)) * up) : relu2(up));
    return add_stage("mlp.down", b(linear(act, load("mlp.down_proj.weight"))));
  }

  const Config& c_;
  const bool has_folded_scales_ = has_folded_scales(checkpoint_);
  std::vector<Expr> history_;  // embed_norm, then each layer's output
  Expr value_embed_;
  Expr cos_;
  Expr sin_;
};

}  // namespace

Expr make_rope_frequencies(double base, Index pair_count) {
  // torch.linspace counts its first half up from 0, and its second half down from 1.
  const float step = 1.0F / static_cast<float>(std::max<Index>(1, pair_count - 1));
  const Matrix exponents = Matrix::generate(Format::fp32, 1, pair_count, [&](Index, Index p) {
    return p < pair_count / 2 || p == 0 ? static_cast<float>(p) * step
                                        : std::fma(static_cast<float>(p + 1 - pair_count), step, 1.0F);
  });
  return to_fp32(pow(constant(1 / base),
                     literal(format_text("linspace(0, 1, {})", pair_count), exponents, {pair_count})));
}

Model build_model(const Checkpoint& checkpoint, const RunOptions& options) {
  return Builder(checkpoint, read_config(checkpoint, options), options.dtype.value_or(Format::bf16)).build();
}

}  // namespace ulpgate::limite
