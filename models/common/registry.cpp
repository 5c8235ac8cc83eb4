#include <array>

#include "models/limite/limite.h"
#include "models/llama/llama.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate {

std::span<const Family* const> list_families() {
  static const std::array families = {&limite::get_family(), &rwkv6::get_family(), &llama::get_family()};
  return families;
}

std::span<const std::string_view> list_gguf_tokenizers() {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"llama", "gpt2", "rwkv", "bert", "t5", "gemma4", "plamo2", "plamo3",
                                       "hybriddna", "whitespace", "none", "no_vocab"});
  return kNames;
}

}  // namespace ulpgate
