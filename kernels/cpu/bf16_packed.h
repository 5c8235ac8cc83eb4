#pragma once

#include <optional>
#include <vector>

#include "kernels/cpu/bf16_dot.h"

namespace ulpgate::kernels::bf16 {

// A bf16 matrix in 12 bits an element, with nothing lost. Decoding a token is as fast as the weights can be
// read, so a quarter fewer bytes take a quarter less time.
//
// An element's low byte is kept as it is. Its high byte holds the sign and a pair of binades, and becomes 4
// bits: the sign, and either zero or one of the seven pairs from the row's largest down. The few elements
// below those are outliers, which are listed apart.
class PackedWeight {
 public:
  static constexpr Index kGroupRows = 32;

  // Nothing if its rows would be no shorter than the matrix's.
  static std::optional<PackedWeight> of(const Matrix& weight);

  [[nodiscard]] Index groups() const { return records_.rows(); }
  [[nodiscard]] Index group_bytes() const { return records_.cols(); }
  // The token, with zeros up to a whole block.
  [[nodiscard]] std::vector<Element> padded_token(const Element* x) const;

  // Writes y[n] for the rows of a group, and returns a bit for each that is undecided. Norms are plain.
  std::uint32_t multiply(Index group, const Element* padded_x, float x_norm, Element* y) const;
  // Writes a row's elements, padded as a token is. A retry finds this copy in the cache.
  void unpack(Index row, Element* elements) const;

 private:
  struct Outlier {
    std::uint16_t col;
    std::uint16_t row;  // in its group
    Element element;
  };

  PackedWeight(Index rows, Index depth);
  [[nodiscard]] Range get_rows(Index group) const { return get_block(group, kGroupRows).within({0, rows_}); }
  bool pack_group(Index group, const Matrix& weight);

  Index rows_;
  Index depth_;
  Matrix records_;  // a row of bytes for each group, so that all are read as one stream
  std::vector<std::vector<Outlier>> outliers_;
};

}  // namespace ulpgate::kernels::bf16
