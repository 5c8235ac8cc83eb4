#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"
#include "files/byte_reader.h"

// Reads pickles as data. Nothing is imported or called: the names that torch.load(weights_only=True) allows
// are recognized, and any other is rejected.
namespace ulpgate {

// The pickle names code that is not on that list.
struct ForbiddenName : Error {
  using Error::Error;
};

// Objects refer to each other by index, so a cycle or a deep nest is harmless.
struct PickleObject {
  using Reference = std::uint32_t;
  enum class Kind : std::uint8_t { other, integer, text, sequence, dict, dtype, global, tensor };

  Kind kind = Kind::other;
  Index integer = 0;
  // Of a dtype or a storage class, safetensors' name for it; of a global or a tensor, the function's name.
  std::string_view text = {};
  std::vector<Reference> items =
      {};  // of a dict, keys and values in turn; of a tensor, its function's arguments
};

struct Pickle {
  std::vector<PickleObject> objects;
  PickleObject::Reference root = 0;
  int protocol = 0;

  // Fails unless the object is of this kind.
  [[nodiscard]] const PickleObject& get(PickleObject::Reference reference, PickleObject::Kind kind) const;
};

// Reads one pickle, whose strings stay in the reader's bytes. A persistent id stands for its own object.
Pickle read_pickle(ByteReader& in);

}  // namespace ulpgate
