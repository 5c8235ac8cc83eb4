#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "ulpgate/matrix.h"

struct XXH3_state_s;

namespace ulpgate {

// XXH3-128 of a stream of bytes. It detects change; it is no defence against forgery.
class Digest {
 public:
  Digest();
  void add(std::span<const std::byte> bytes);
  // The elements in row order with canonical NaNs, so that it does not matter how rows are split.
  void add(const Matrix& matrix);
  [[nodiscard]] std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace ulpgate
