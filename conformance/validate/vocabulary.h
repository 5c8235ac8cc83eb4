#pragma once

#include <optional>

#include "files/checkpoint.h"

namespace ulpgate {

// A tokenizer's tokens.
struct Vocabulary {
  struct Token {
    std::string text;
    bool is_normal = true;  // converters respell control, added and byte tokens
  };

  std::string file;
  bool is_gguf = false;
  std::map<Index, Token> tokens = {};
  std::vector<std::string> merges = {};  // of a byte-level BPE, each as "left right"
  std::string end_token = {};            // empty if no file names one

  [[nodiscard]] std::optional<Index> find_end_id() const;
};

// From a GGUF file, or from tokenizer.json or vocab.json beside the config. Empty if there is none.
std::optional<Vocabulary> read_vocabulary(const Checkpoint& checkpoint, Problems& problems);

// Adds a finding if the same text could get other ids.
void compare_vocabularies(const Vocabulary& exported, const Vocabulary& source, Problems& findings);

}  // namespace ulpgate
