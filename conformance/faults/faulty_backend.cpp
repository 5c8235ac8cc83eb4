#include "conformance/faults/faulty_backend.h"

#include "conformance/comparison.h"
#include "core/layout.h"

namespace ulpgate {

FaultyBackend::FaultyBackend(const Backend& correct, const Fault& fault)
    : correct_(correct),
      fault_(fault),
      faulty_emulation_(emulate_in_fp64(fault.arithmetic)),
      control_emulation_(emulate_in_fp64(
          {fault.arithmetic.summation == Summation::blocked ? Summation::blocked : Summation::sequential})) {}

Expr FaultyBackend::compile(const FormulaSite& site) const {
  const Expr faulty = fault_.rewrite(site);
  return faulty ? faulty : site.formula;
}

bool FaultyBackend::affects_rounding(Format format) const {
  const Narrowing narrowing = fault_.arithmetic.narrowing;
  return narrowing == Narrowing::flush_subnormals ? format == Format::fp16
                                                  : narrowing != Narrowing::nearest && is_16_bit(format);
}

bool FaultyBackend::affects_products(Format format) const {
  return affects_rounding(format) || fault_.arithmetic.summation != Summation::blocked;
}

Matrix FaultyBackend::run(bool is_affected, const Call& call) const {
  if (!is_affected) return call(correct_);
  Matrix result = call(correct_).clone();
  const Matrix faulty = call(*faulty_emulation_);
  for_each_difference(call(*control_emulation_), faulty,
                      [&](Index r, Index c) { result.set(r, c, faulty.get(r, c)); });
  return result;
}

Matrix FaultyBackend::elementwise(std::span<const Step> steps, std::span<const Matrix> inputs) const {
  return run(std::ranges::any_of(steps, [&](const Step& step) { return affects_rounding(step.format); }),
             [&](const Operators& operators) { return operators.elementwise(steps, inputs); });
}

Matrix FaultyBackend::linear(Format format, const Matrix& x, const Matrix& weight) const {
  return run(affects_products(format),
             [&](const Operators& operators) { return operators.linear(format, x, weight); });
}

Matrix FaultyBackend::norm(Format format, const Matrix& x, const Norm& norm) const {
  return run(affects_rounding(format),
             [&](const Operators& operators) { return operators.norm(format, x, norm); });
}

Matrix FaultyBackend::sum(Format format, const Matrix& x, Index group) const {
  return run(affects_rounding(format),
             [&](const Operators& operators) { return operators.sum(format, x, group); });
}

Matrix FaultyBackend::length(Format format, const Matrix& x, Index group) const {
  return run(affects_rounding(format),
             [&](const Operators& operators) { return operators.length(format, x, group); });
}

Matrix FaultyBackend::query_key(Format format, const Matrix& q, const Matrix& k,
                                const Attention& attention) const {
  return run(affects_products(format),
             [&](const Operators& operators) { return operators.query_key(format, q, k, attention); });
}

Matrix FaultyBackend::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  return run(affects_rounding(format),
             [&](const Operators& operators) { return operators.softmax(format, scores, attention); });
}

Matrix FaultyBackend::context(Format format, const Matrix& probs, const Matrix& v,
                              const Attention& attention) const {
  return run(affects_rounding(format),
             [&](const Operators& operators) { return operators.context(format, probs, v, attention); });
}

Matrix FaultyBackend::wkv(const Recurrence& inputs, Matrix& state) const {
  if (!fault_.arithmetic.narrow_state) return correct_.wkv(inputs, state);
  std::vector<Matrix> outputs;
  for (Index t = 0; t < inputs.key.rows(); ++t) {
    Recurrence token = inputs;
    for (Matrix* sequence : {&token.key, &token.value, &token.decay, &token.receptance}) {
      if (!sequence->empty()) *sequence = sequence->slice_rows({t, t + 1});
    }
    outputs.push_back(correct_.wkv(token, state));
    state = correct_.cast(Format::fp32, correct_.cast(Format::bf16, state));
  }
  return inputs.receptance.empty() ? Matrix() : stack_rows(outputs);
}

std::unique_ptr<LossSum> FaultyBackend::loss(int attempt) const { return correct_.loss(attempt); }

}  // namespace ulpgate
