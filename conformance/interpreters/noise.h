#pragma once

#include "conformance/interpreters/accumulator.h"
#include "conformance/interpreters/plain_operators.h"

namespace ulpgate {

// What a kernel may do beyond a formula's own roundings.
struct NoiseModel {
  std::optional<ValueSet> operand_values = {};  // to which it rounds the operands of a matrix product
  // How it adds products of fp8 codes. This is replayed, even with no noise.
  std::optional<Accumulator> fp8_accumulator = {};
};

// A formula in fp64, with random errors where an implementation would have rounding errors. With u = 2^-24:
//
//   a rounding that changes a value    uniform, within half a ULP
//   an fp32 operation                  2u of its result, and for a function also of its argument
//   an fp32 sum of n terms             normal, u·(sqrt(n) + n/16)·(|sum| + sqrt(Σ terms²))
//
// The n/16 is for tensor cores, which truncate. An error is a function of the seed and the value, so equal
// values err alike, as they do in hardware, and no result depends on which other elements are evaluated.
class Noise final : public plain::PlainOperators<double> {
 public:
  // Each error is multiplied by `amplitude`. With 0, this is the ideal.
  Noise(const NoiseModel& model, std::uint64_t seed, double amplitude);

  [[nodiscard]] Matrix norm(Format format, const Matrix& x, const Norm& norm) const override;
  [[nodiscard]] Matrix sum(Format format, const Matrix& x, Index group) const override;
  [[nodiscard]] Matrix softmax(Format format, const Matrix& scores,
                               const Attention& attention) const override;

 private:
  [[nodiscard]] Matrix elements(Format format, Index rows, Index cols) const override;
  void round(Format format, Row& values) const override;
  void round_step(const Step& step, const Row& operand, Row& values) const override;
  void write(const Matrix& y, Index row, Index first, const Row& values) const override;
  [[nodiscard]] Row products(const Row& x, const Row& weight, Index depth, Format inputs) const override;

  // Uniform within ±amplitude. Each `stream` is independent.
  [[nodiscard]] double draw(double value, std::uint64_t stream) const;
  void add_rounding_errors(const ValueSet& target, Row& values) const;
  [[nodiscard]] double draw_sum_error(double sum, double term_norm, Index term_count) const;

  NoiseModel model_;
  std::uint64_t key_;
  double amplitude_;
};

}  // namespace ulpgate
