#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/model.h"

// Overflow tracking: how near each stage comes to the ends of its format.
namespace ulpgate {

// A value that is not finite.
struct Overflow {
  std::string stage;
  Index token;
  Index channel;  // counted across the token's row
  double value;
};

struct StageRange {
  std::string name;
  std::string role;
  Index layer = kNoLayer;
  Format format = Format::fp32;
  Index count = 0;
  double largest = 0;  // finite magnitude
  Index subnormals = 0;
  Index underflows = 0;  // zeros whose exact value is not zero
  Index infinities = 0;
  Index nans = 0;
  std::optional<Overflow> first_overflow = {};

  // How many times the largest value could double before it overflows.
  [[nodiscard]] double headroom_bits() const;
};

struct Ranges {
  std::vector<StageRange> stages;

  // By stage order, then token, then channel.
  [[nodiscard]] std::optional<Overflow> first_overflow() const;
  // The stage with the least headroom.
  [[nodiscard]] const StageRange& tightest() const;
};

// The first overflow or else the least headroom, as part of a sentence.
std::string describe(const Ranges& ranges);

}  // namespace ulpgate
