#pragma once

#include "conformance/validate/inspection.h"

namespace ulpgate {

// Which tensor of the source each one of an export should equal.
struct Pairing {
  Tensors counterparts;                 // by the export's names
  std::set<std::string> only_exported;  // neither has those that a checkpoint may leave out
  std::set<std::string> only_in_source;
  // One of the two is a GGUF file that ulpgate has no converter for, so only equal names are known to mean
  // the same. These were paired by GGUF's usual names or by their values.
  bool is_across_formats = false;
  std::set<std::string> guessed;
};

Pairing pair_tensors(const Inspection& exported, const Inspection& source);

}  // namespace ulpgate
