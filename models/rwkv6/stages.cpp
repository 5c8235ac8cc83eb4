#include "core/formulas.h"
#include "models/common/model_builder.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

constexpr double kFinalNormEpsilon = 1e-5;

class Builder : ModelBuilder {
 public:
  Builder(const Checkpoint& checkpoint, const Config& config)
      : ModelBuilder(checkpoint, {"rwkv6", config.dtype, config.vocabulary_size, config.layer_count}),
        c_(config) {}

  Model build() && {
    const Expr embed = add_stage("embed", gather(b(read_stored("rwkv.embeddings.weight")), token_ids()));
    Expr x = add_stage("embed_norm", b(normalize(embed, get_layer_tensor_name(0, "pre_ln"), c_.epsilon)));
    for (layer_ = 0; layer_ < c_.layer_count; ++layer_) x = add_channel_mixing(add_time_mixing(x));
    x = add_final_norm(b(normalize(x, "rwkv.ln_out", kFinalNormEpsilon)));
    add_logits(b(linear(x, b(read_stored("head.weight")))));
    return std::move(model_);
  }

 private:
  [[nodiscard]] Expr load(const std::string& name, std::optional<Shape> shape = {}) const {
    return b(read_stored(get_layer_tensor_name(layer_, name), std::move(shape)));
  }
  // These are stored as [1, 1, D].
  [[nodiscard]] Expr load_vector(const std::string& name) const { return load(name, Shape{c_.hidden_size}); }

  // Over the last axis of x.
  [[nodiscard]] Unrounded normalize(const Expr& x, const std::string& module, double epsilon) const {
    const Shape shape(x->shape.begin() + 1, x->shape.end());
    return layer_norm(x, epsilon, b(read_stored(module + ".weight", shape)),
                      b(read_stored(module + ".bias", shape)));
  }
  // Moves x a fraction m of the way toward the previous token's.
  [[nodiscard]] Expr blend(const Expr& x, const Expr& m) const { return b(x + b(b(previous(x) - x) * m)); }
  // x[:, j] of a stage [T, n, D].
  [[nodiscard]] static Expr get_part(const Expr& x, Index j) { return flatten_rows(slice(x, 1, {j, j + 1})); }

  // A product that writes to the residual stream, at the stream's scale.
  Expr add_rescaled_product(std::string_view role, const Expr& x, const std::string& name) {
    const Index k =
        count_halvings(layer_, c_.rescale_every) - count_halvings(layer_, c_.stored_rescale_every);
    if (k == 0) return add_stage(role, b(linear(x, load(name))));
    return add_stage(role, b(linear(x, b(load(name) / constant(power_of_two(static_cast<int>(k)))))), {},
                     {.feature = "a layer with divided weights"});
  }

  // Five blends of x, for w, k, v, r and g, whose fractions depend on the data.
  Expr add_token_shift(const Expr& x) {
    const Expr mix_x = add_stage("att.mix_x", blend(x, load_vector("attention.time_maa_x")));
    const Expr down = add_stage("att.mix_down", b(matmul(mix_x, load("attention.time_maa_w1"))));
    std::vector<Expr> parts(5);
    for (Index j = 0; j < 5; ++j) {
      const Range channels = get_block(j, c_.mix_rank);
      const Expr matrices = load("attention.time_maa_w2", Shape{5 * c_.mix_rank, c_.hidden_size});
      parts[j] = b(matmul(b(tanh(slice(down, 1, channels))), slice(matrices, 0, channels)));
    }
    const Expr up = add_stage("att.mix_up", concat(parts, 1), {5, c_.hidden_size});
    for (Index j = 0; j < 5; ++j)
      parts[j] = blend(x, b(load_vector(std::string("attention.time_maa_") + "wkvrg"[j]) + get_part(up, j)));
    return add_stage("att.mixed", concat(parts, 1), {5, c_.hidden_size});
  }

  Expr add_decay(const Expr& x) {
    const Expr down = add_stage("att.decay_down", b(matmul(x, load("attention.time_decay_w1"))));
    const Expr up = add_stage("att.decay_up", b(matmul(b(tanh(down)), load("attention.time_decay_w2"))));
    // The official loader keeps time_decay in fp32 for an fp16 run, but not for a bf16 one.
    const Rounding wide = c_.dtype == Format::fp16 ? f : b;
    const Expr bias =
        wide(read_stored(get_layer_tensor_name(layer_, "attention.time_decay"), Shape{c_.hidden_size}));
    return add_stage("att.decay", f(exp(-f(exp(add_stage("att.decay_raw", wide(bias + up)))))));
  }

  Expr add_time_mixing(const Expr& input) {
    const Expr mixed = add_token_shift(
        add_stage("att.ln", b(normalize(input, get_layer_tensor_name(layer_, "ln1"), c_.epsilon))));
    const auto add_projection = [&](const std::string& name, Index part) {
      return add_stage("att." + name,
                       b(linear(get_part(mixed, part), load("attention." + name + ".weight"))));
    };
    const Expr r = split_heads(add_projection("receptance", 3), c_.head_size);
    const Expr k = split_heads(add_projection("key", 1), c_.head_size);
    const Expr v = split_heads(add_projection("value", 2), c_.head_size);
    const Expr gate = add_projection("gate", 4);
    const Expr w = split_heads(add_decay(get_part(mixed, 0)), c_.head_size);

    const Expr y = add_stage("att.wkv", wkv(r, k, v, w, load("attention.time_faaaa")), {c_.hidden_size});
    add_stage("att.state", wkv_state(k, v, w));
    const Expr normed =
        add_stage("att.norm",
                  f(normalize(split_heads(y, c_.head_size), get_layer_tensor_name(layer_, "attention.ln_x"),
                              c_.group_epsilon)),
                  {c_.hidden_size});
    const Expr gated = add_stage("att.gated", b(b(normed) * b(silu(gate))));
    return add_stage("att.residual",
                     b(input + add_rescaled_product("att.output", gated, "attention.output.weight")));
  }

  Expr add_channel_mixing(const Expr& input) {
    const Expr x = add_stage("ffn.ln", b(normalize(input, get_layer_tensor_name(layer_, "ln2"), c_.epsilon)));
    const Expr blends = concat(
        {blend(x, load_vector("feed_forward.time_maa_k")), blend(x, load_vector("feed_forward.time_maa_r"))},
        1);
    const Expr mixed = add_stage("ffn.mixed", blends, {2, c_.hidden_size});
    const Expr key = add_stage("ffn.key", b(linear(get_part(mixed, 0), load("feed_forward.key.weight"))));
    const Expr value =
        add_rescaled_product("ffn.value", add_stage("ffn.act", relu2(key)), "feed_forward.value.weight");
    const Expr gate =
        add_stage("ffn.receptance", b(linear(get_part(mixed, 1), load("feed_forward.receptance.weight"))));
    const Expr z = b(input + b(b(sigmoid(gate)) * value));
    const bool halves =
        count_halvings(layer_ + 1, c_.rescale_every) > count_halvings(layer_, c_.rescale_every);
    return halves ? add_layer_output(b(z / constant(2)), "a halving layer") : add_layer_output(z);
  }

  const Config& c_;
};

}  // namespace

Model build_model(const Checkpoint& checkpoint, const RunOptions& options) {
  return Builder(checkpoint, read_config(checkpoint, options)).build();
}

}  // namespace ulpgate::rwkv6
