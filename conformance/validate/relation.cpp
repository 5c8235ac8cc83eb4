#include "conformance/validate/relation.h"

#include <cmath>

#include "conformance/comparison.h"
#include "conformance/validate/approximation.h"
#include "files/quantized/quantization.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

const Kernels& get_kernels() {
  static const Kernels shared;
  return shared;
}

Matrix cast_values(Format format, const Matrix& x) {
  if (x.format() == format) return x;
  return format == Format::fp64
             ? Matrix::generate(format, x.rows(), x.cols(), [&](Index r, Index c) { return x.get(r, c); })
             : get_kernels().cast(format, x);
}

Matrix scale_values(Format format, const Matrix& x, double factor) {
  return get_kernels().apply(Scalar::multiply, std::min(format, Format::fp32),
                             x.format() == Format::fp64 ? cast_values(Format::fp32, x) : x,
                             Matrix::scalar(Format::fp32, factor));
}

bool are_equal(const Matrix& a, const Matrix& b) {
  const Format common =
      a.format() == b.format() ? a.format() : std::max({a.format(), b.format(), Format::fp32});
  return !find_first_mismatch("", cast_values(common, a), cast_values(common, b));
}

Matrix read_elements(const Tensor& tensor, Range elements) {
  return tensor.read_rows(elements, 1).reshaped(1, elements.size());
}

// The power of two nearest to the ratio of their magnitudes, from the first values.
int fit_tensor_exponent(const Tensor& exported, const Tensor& source) {
  const Range first{0, std::min<Index>(exported.size(), 1 << 14)};
  return fit_exponent(read_elements(source, first), read_elements(exported, first));
}

Tensor transform_blocks(const Tensor& source, const std::function<Matrix(const Matrix&)>& transform) {
  return Tensor::from_generator(source.name, source.shape, Format::fp32, [=](Range elements) {
    return cast_values(Format::fp32, transform(read_elements(source, elements)));
  });
}

std::optional<TensorRelation> match_quantization(const Tensor& exported, const Tensor& source,
                                                 std::optional<double> scale) {
  const auto match = [&](Relation relation, int exponent, double factor) -> std::optional<TensorRelation> {
    // from_pretrained(dtype=torch.bfloat16) casts before it quantizes.
    for (const Format format : {Format::fp32, Format::bf16}) {
      const Tensor expected =
          factor == 1 && format == Format::fp32 ? source : transform_blocks(source, [=](const Matrix& b) {
            return scale_values(format, cast_values(format, b), factor);
          });
      if (const std::optional<double> error = measure_approximation(exported, expected))
        return {{relation, exponent, {}, *error}};
    }
    return std::nullopt;
  };
  const int k = fit_tensor_exponent(exported, source);
  std::optional<TensorRelation> found = match(Relation::quantized, 0, 1);
  if (!found && k != 0) found = match(Relation::quantized, k, std::ldexp(1.0, k));
  // A scale near 1 is within the error either way, so the closer of the two is taken.
  const std::optional<TensorRelation> folded = scale ? match(Relation::folded, 0, *scale) : std::nullopt;
  return folded && (!found || folded->relative_error < found->relative_error) ? folded : found;
}

}  // namespace

TensorRelation relate(const Tensor& exported, const Tensor& source, std::optional<double> scale) {
  const auto holds = [&](const auto& test) {
    return holds_for_all_ranges(exported, [&](Range elements) {
      return test(read_elements(exported, elements), read_elements(source, elements));
    });
  };
  const auto is = [&](const auto& expected) {
    return holds([&](const Matrix& a, const Matrix& b) { return are_equal(a, expected(b)); });
  };
  const Format format = exported.require_format();
  if (is([](const Matrix& b) { return b; })) return {Relation::identical};
  if (exported.quantization)
    return match_quantization(exported, source, scale).value_or(TensorRelation{Relation::different});

  // The values may have passed through a 16-bit format on their way to this one.
  for (const Format narrow : {format, Format::bf16, Format::fp16}) {
    if (is([&](const Matrix& b) { return cast_values(format, cast_values(narrow, b)); }))
      return {Relation::cast, 0, narrow};
  }
  if (scale) {
    const double narrowed = cast_values(Format::bf16, Matrix::scalar(Format::fp64, *scale)).get(0, 0);
    const auto fold = [&](Format product, const Matrix& b) {
      return cast_values(format, scale_values(product, cast_values(Format::bf16, b), narrowed));
    };
    if (is([&](const Matrix& b) { return fold(Format::bf16, b); })) return {Relation::folded};
    if (!is_16_bit(format) && is([&](const Matrix& b) { return fold(Format::fp32, b); }))
      return {Relation::folded};
  }
  if (const int k = fit_tensor_exponent(exported, source); k != 0) {
    // Converters divide in either format, before the cast or after it; and a source that was itself divided
    // has lost bits.
    const double factor = std::ldexp(1.0, k);
    const auto is_undone = [&](const Matrix& a, const Matrix& b) {
      return are_equal(scale_values(b.format(), a, 1 / factor), b);
    };
    if (is([&](const Matrix& b) { return scale_values(format, b, factor); }) ||
        is([&](const Matrix& b) { return scale_values(format, cast_values(format, b), factor); }) ||
        is([&](const Matrix& b) { return cast_values(format, scale_values(b.format(), b, factor)); }) ||
        (k > 0 && holds(is_undone))) {
      return {Relation::scaled, k};
    }
  }
  const auto truncate = [&](const Matrix& b) {
    return Matrix::generate(format, 1, b.cols(), [&](Index, Index c) { return b.get(0, c); });
  };
  return {is(truncate) ? Relation::truncated : Relation::different};
}

bool are_equal_in_format(const Tensor& a, const Tensor& b, Format format) {
  return holds_for_all_ranges(a, [&](Range elements) {
    return are_equal(cast_values(format, read_elements(a, elements)),
                     cast_values(format, read_elements(b, elements)));
  });
}

Tensor transform_tensor(const Tensor& source, const std::function<float(Index, float)>& transform) {
  return Tensor::from_generator(source.name, source.shape, Format::fp32, [=](Range elements) {
    const Matrix result(Format::fp32, 1, elements.size());
    for (Index i = 0; const float value : read_floats(source, elements)) {
      *result.at<float>(0, i) = transform(elements.begin + i, value);
      ++i;
    }
    return result;
  });
}

}  // namespace ulpgate
