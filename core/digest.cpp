#include "core/digest.h"

#include <xxhash.h>

#include "core/text.h"

namespace ulpgate {

Digest::Digest() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  XXH3_128bits_reset(state_.get());
}

void Digest::add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

void Digest::add(const Matrix& matrix) {
  const Matrix elements = canonicalize_nans(matrix);
  add({elements.at(0), static_cast<std::size_t>(elements.bytes())});
}

std::string Digest::hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return format_text("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace ulpgate
