#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/range.h"

namespace ulpgate::cli {

// What the command line can say. An empty string means that the option was not given.
struct Arguments {
  std::string command_line;
  std::string model;
  std::vector<std::string> other_models;  // of drift
  std::string tokens;
  std::string text;
  std::string output;
  std::string dtype;
  std::map<std::string, std::string> overrides;  // by OptionSpec::name
  std::string path;
  int threads = 0;
  std::uint64_t seed = 0;
  bool verbose = false;

  std::string json;
  std::string markdown;
  std::string html;
  std::string junit;

  // gate
  std::vector<std::string> filters;
  std::string shard;
  std::string digests;
  std::string record_digests;
  bool self_test = false;
  bool exhaustive = false;
  bool list = false;

  // trace, stages and synth
  std::string backend = "kernels";
  std::vector<std::string> stages;
  Index chunk = 0;
  Index layers = 0;

  // check and drift
  std::string trace;
  std::string names;
  bool match = false;
  std::string save_names;
  std::string require = "narrower";

  // validate
  std::string against;
  bool skip_forward = false;
  bool is_strict = false;

  // drift
  std::vector<std::string> compare;
  std::string baseline;
  std::optional<double> max_kl;
  std::optional<Index> window;
  bool attribute = false;
  Index precision = 0;
  Index length = 256;
};

// Such as "--head-mode" for "head_mode".
inline std::string to_flag(std::string option_name) {
  std::ranges::replace(option_name, '_', '-');
  return "--" + option_name;
}

}  // namespace ulpgate::cli
