#include "conformance/interpreters/ideal.h"

#include <boost/multiprecision/mpfr.hpp>
#include <cstring>

#include "conformance/interpreters/plain_operators.h"
#include "core/error.h"

namespace ulpgate {
namespace {

class Fp64Ideal final : public plain::PlainOperators<double> {
 private:
  [[nodiscard]] Matrix elements(Format /*format*/, Index rows, Index cols) const override {
    return {Format::fp64, rows, cols};
  }
  void round(Format /*format*/, Row& /*values*/) const override {}
  void write(const Matrix& y, Index row, Index first, const Row& values) const override {
    std::copy(values.begin(), values.end(), y.at<double>(row, first));
  }
};

using Real = boost::multiprecision::number<boost::multiprecision::mpfr_float_backend<0>,
                                           boost::multiprecision::et_off>;

// An element is this header and then the limbs of an MPFR number.
struct ElementHeader {
  std::int64_t kind;  // MPFR's, counted from that of +0
  std::int64_t exponent;
};

long get_precision(const Matrix& elements) {
  return 8 * (elements.element_bytes() - static_cast<long>(sizeof(ElementHeader)));
}

// `number` refers to the element's own limbs.
void view_element(mpfr_ptr number, const Matrix& elements, Index row, Index col) {
  auto* header = elements.at<ElementHeader>(row, col);
  // NOLINTNEXTLINE(readability-redundant-parentheses): they select the function, not the macro
  (mpfr_custom_init_set)(number, static_cast<int>(header->kind) + MPFR_ZERO_KIND, header->exponent,
                         get_precision(elements), header + 1);
}

class MultiprecisionIdeal final : public plain::PlainOperators<Real> {
 public:
  explicit MultiprecisionIdeal(Index bits) : digits_(static_cast<unsigned>(ceil_div(bits * 30103, 100000))) {
    Real::default_precision(digits_);
    limb_bytes_ = static_cast<Index>(mpfr_custom_get_size(mpfr_get_prec(Real(0).backend().data())));
  }

 private:
  // Every operator starts by asking for its result's elements.
  [[nodiscard]] Matrix elements(Format /*format*/, Index rows, Index cols) const override {
    Real::default_precision(digits_);
    return Matrix::opaque(static_cast<Index>(sizeof(ElementHeader)) + limb_bytes_, rows, cols);
  }
  void round(Format /*format*/, Row& /*values*/) const override {}

  void write(const Matrix& y, Index row, Index first, const Row& values) const override {
    for (Index c = 0; c < std::ssize(values); ++c) {
      auto* header = y.at<ElementHeader>(row, first + c);
      *header = {};
      mpfr_t number;
      view_element(number, y, row, first + c);
      mpfr_set(number, values[c].backend().data(), MPFR_RNDN);
      // NOLINTNEXTLINE(readability-redundant-parentheses): as above
      *header = {(mpfr_custom_get_kind)(number)-MPFR_ZERO_KIND, (mpfr_custom_get_exp)(number)};
    }
  }

  [[nodiscard]] Row read(const Matrix& x, Index row, Range cols) const override {
    if (x.format() != Format::opaque) return PlainOperators::read(x, row, cols);
    Row values(cols.size());
    for (Index c = 0; c < cols.size(); ++c) {
      mpfr_t number;
      view_element(number, x, row, cols.begin + c);
      mpfr_set(values[c].backend().data(), number, MPFR_RNDN);
    }
    return values;
  }

  [[nodiscard]] Matrix compare(Comparison comparison, const Matrix& a, const Matrix& b) const override {
    Real::default_precision(digits_);
    return Matrix::generate(Format::boolean, a.rows(), a.cols(), [&](Index r, Index c) {
      return evaluate_comparison(comparison, read(a, r, {c, c + 1})[0], read(b, r, {c, c + 1})[0]) ? 1 : 0;
    });
  }

  unsigned digits_;
  Index limb_bytes_;
};

}  // namespace

Ideal::Ideal(Index bits) {
  if (bits != 0 && (bits < 53 || bits > kMaxBits))
    fail("the precision must be from 53 to {} bits, not {}", kMaxBits, bits);
  if (bits == 0) {
    operators_ = std::make_shared<Fp64Ideal>();
  } else {
    operators_ = std::make_shared<MultiprecisionIdeal>(bits);
  }
}

Matrix Ideal::to_readable(const Matrix& result) {
  if (result.format() != Format::opaque) return result;
  return Matrix::generate(Format::fp64, result.rows(), result.cols(), [&](Index r, Index c) {
    mpfr_t number;
    view_element(number, result, r, c);
    return mpfr_get_d(number, MPFR_RNDN);
  });
}

}  // namespace ulpgate
