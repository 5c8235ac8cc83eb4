#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace ulpgate {

inline constexpr Index kMaxPromptLength = Index{1} << 24;  // positions stay exact in fp32

// Fails, naming `origin`, on an empty or overlong list and on an id outside the vocabulary.
void check_tokens(std::span<const Index> tokens, Index vocabulary, std::string_view origin);

// A list of whole numbers of any dtype, alone or as a batch of one.
std::vector<Index> read_token_tensor(const Tensor& ids, Index vocabulary, std::string_view origin);

// The same from an .npy file or a JSON list; or from a text file, with white space or commas between ids.
std::vector<Index> read_tokens(const std::filesystem::path& path, Index vocabulary);

using Corpus = std::vector<std::vector<Index>>;

// The same, or several prompts: a list of lists, a tokenizer's batch, or an array with a row for each.
Corpus read_corpus(const std::filesystem::path& path, Index vocabulary);

}  // namespace ulpgate
