#pragma once

#include <string>
#include <vector>

#include "conformance/loading.h"

namespace ulpgate {

// A checkpoint, how to run it, and a prompt.
struct Case {
  std::string name;
  Checkpoint checkpoint;
  RunOptions options;
  std::vector<Index> tokens;

  [[nodiscard]] Model load_model() const { return ulpgate::load_model(checkpoint, options); }
};

// Small seeded models that between them have every feature of every family.
std::vector<std::string> list_builtin_cases();
Case make_builtin_case(const std::string& name, std::uint64_t seed = 0);

// Random tokens that a tokenizer could produce.
std::vector<Index> make_seeded_prompt(const Model& model, Index token_count, std::uint64_t seed);
Case truncate_prompt(Case test_case, Index max_token_count);

// Multiplies a tensor by a power of two.
void scale_tensor(Checkpoint& checkpoint, const std::string& name, int exponent);

}  // namespace ulpgate
