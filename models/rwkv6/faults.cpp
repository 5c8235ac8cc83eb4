#include "models/common/faults.h"

#include "files/quantized/bitsandbytes.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

using Site = const FormulaSite&;

// Matches stored weight / 2^k.
FaultRewrite at_divided_weight(Expr (*replace)(Rounding b, const Expr& weight, const Expr& divisor)) {
  return at_roles({"att.output", "ffn.value"},
                  at_scalar(Scalar::divide, [replace](Site site, const Expr& node) {
                    return replace({site.dtype}, node->args[0], node->args[1]);
                  }));
}

// The weight after Int8 quantization, with its codes, rather than its scales, divided by `divisor`.
Expr quantize_to_int8(const Expr& source, int divisor) {
  const Tensor tensor =
      Tensor::from_generator("int8", source->shape, Format::fp32, [source, divisor](Range elements) {
        const Range rows{elements.begin / source->width, elements.end / source->width};
        auto encoded = bitsandbytes::Int8Matrix::encode(evaluate_fixed(Kernels(), slice(source, 0, rows)));
        for (std::int8_t& code : encoded.codes) code = static_cast<std::int8_t>(code / divisor);
        return encoded.decode();
      });
  return Rounding{source->format}(weight(tensor));
}

Expr divide_int8_codes(Rounding /*b*/, const Expr& weight, const Expr& divisor) {
  return quantize_to_int8(weight, static_cast<int>(std::clamp(match_constant(divisor).value(), 1.0, 256.0)));
}

Expr swap_first_blends(Site /*site*/, const Expr& node) {
  return node.with_arg(0, node->args.at(1)).with_arg(1, node->args[0]);
}

Expr halve_rank(Site /*site*/, const Expr& node) {
  const Range half{0, ceil_div(node->args[0]->width, 2)};
  return node.with_args({slice(node->args[0], -1, half), slice(node->args[1], -1, half)});
}

Expr narrow_result(Site site) {
  return site.formula->format == Format::fp32 ? round_trip(site.dtype, site.formula) : Expr();
}

Expr narrow_log_decay(Site site) {
  const Expr logarithm = match_unary(site.formula, Scalar::exp);
  return logarithm ? site.formula.with_arg(0, round_trip(site.dtype, logarithm)) : Expr();
}

Expr keep_in_fp16(Site site) {
  return site.dtype == Format::fp16 ? Expr() : round_trip(Format::fp16, site.formula);
}

Expr compute_in_bf16(Site site) {
  return site.dtype == Format::bf16 ? Expr() : Rounding{site.dtype}(site.formula.with_format(Format::bf16));
}

}  // namespace

std::span<const Fault> list_faults() {
  using enum Verdict;
  static const std::vector<Fault> faults = {
      {"weights-multiplied", "the rescaled weights are multiplied by 2^k, not divided", wrong,
       at_divided_weight(
           [](Rounding b, const Expr& weight, const Expr& divisor) { return b(weight * divisor); })},
      {"weights-not-divided", "the stream is halved, but the rescaled weights are not divided", wrong,
       at_divided_weight([](Rounding, const Expr& weight, const Expr&) { return weight; })},
      {"weights-divided-twice", "the rescaled weights are divided twice, as those saved after inference are",
       wrong, at_divided_weight([](Rounding b, const Expr& weight, const Expr& divisor) {
         return b(b(weight / divisor) / divisor);
       })},
      {"int8-codes-rescaled", "rescaling divides the Int8 codes, not their scales", wrong,
       at_divided_weight(divide_int8_codes)},
      {"halving-missing", "the layer's output is not halved", wrong,
       at_roles({"out"}, [](Site site) { return match_binary(site.formula, Scalar::divide)[0]; })},
      {"token-shift-lost", "the previous token reads as zero, as when it is not stored between calls", wrong,
       at_kind<op::Previous>([](Site, const Expr& node) { return zeros(node->format); })},
      {"mix-order", "the five blends are taken as k, w, v, r, g, not w, k, v, r, g", wrong,
       at_roles({"att.mixed"}, at_kind<op::Concat>(swap_first_blends))},
      {"mix-rank-halved", "half of the low-rank mix is read, as when its rank is fixed in code", wrong,
       at_roles({"att.decay_up", "att.mix_up"}, at_kind<op::MatMul>(halve_rank))},
      {"decay-matrices-quantized", "the decay's low-rank matrices are quantized to 8 bits", wrong,
       at_roles({"att.decay_down", "att.decay_up"}, at_kind<op::MatMul>([](Site, const Expr& node) {
                  return node.with_arg(1, quantize_to_int8(node->args[1], 1));
                }))},
      {"raw-decay-narrowed", "time_decay and its sum are fp16, as after model.half()", wrong,
       at_roles({"att.decay_raw"}, narrow_result)},
      {"decay-narrowed", "the decay is rounded to 16 bits", wrong, at_roles({"att.decay"}, narrow_result)},
      {"log-decay-narrowed", "the decay's logarithm is rounded to 16 bits", wrong,
       at_roles({"att.decay"}, narrow_log_decay)},
      {"group-norm-epsilon", "the group norm's epsilon is 1e-5, without the head size divisor", wrong,
       at_roles({"att.norm"}, at_kind<op::Norm>([](Site, const Expr& node) {
                  return node.with_kind(op::Norm{1e-5F, true});
                }))},
      {"key-kept-in-fp16", "a key projection of a bf16 run passes through fp16, whose range is smaller",
       wrong, at_roles({"ffn.key", "att.key"}, keep_in_fp16)},
      {"embedding-norm-in-bf16",
       "the embedding's norm is computed in the file's bf16, not in the run's dtype", wrong,
       at_roles({"embed_norm"}, compute_in_bf16)},
  };
  return faults;
}

}  // namespace ulpgate::rwkv6
