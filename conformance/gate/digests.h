#pragma once

#include <map>
#include <string>
#include <vector>

#include "conformance/cases.h"

// Golden digests pin the stages themselves. The reference and the kernels run one description of each
// model, so a mistake in that description moves both, and only a record from before can show it.
namespace ulpgate {

struct CaseDigests {
  std::vector<Index> tokens;
  std::string weights;                        // the digest of the checkpoint's tensors
  std::map<std::string, std::string> stages;  // by name
  // Of a user's checkpoint: the config, and the options of the run, as JSON text.
  std::string settings = {};
};

using DigestFile = std::map<std::string, CaseDigests>;  // by case

inline constexpr int kDigestFormatVersion = 1;

std::map<std::string, std::string> compute_stage_digests(const Model& model, std::span<const Index> tokens,
                                                         const Operators& operators,
                                                         const Progress& progress = ignore_progress);
// What CaseDigests::settings holds.
std::string describe_settings(const Case& test_case);
// Always by the reference.
CaseDigests record_digests(const Case& test_case, const Progress& progress = ignore_progress);

// The first stage of the model whose digest is not the golden one, or else a golden stage that the
// model no longer has. Empty if nothing moved.
std::string find_first_changed_stage(const Model& model, const std::map<std::string, std::string>& golden,
                                     const std::map<std::string, std::string>& actual);

std::string to_text(const DigestFile& file);
DigestFile parse_digests(std::string_view text, std::string_view origin);
// golden/digests.json and each models/*/digests.json, as they were when this program was built.
const DigestFile& get_builtin_digests();

}  // namespace ulpgate
