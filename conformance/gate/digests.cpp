#include "conformance/gate/digests.h"

#include <nlohmann/json.hpp>

#include "conformance/gate/checks.h"
#include "conformance/provenance.h"
#include "core/digest.h"
#include "files/tokens.h"

namespace ulpgate {

void to_json(Json& json, const CaseDigests& digests) {
  json = {{"tokens", digests.tokens}, {"weights", digests.weights}, {"stages", digests.stages}};
  if (!digests.settings.empty()) json["settings"] = Json::parse(digests.settings);
}

void from_json(const Json& json, CaseDigests& digests) {
  digests = {json.at("tokens"), json.at("weights"), json.at("stages"),
             json.contains("settings") ? json["settings"].dump() : ""};
}

namespace {

// A short prompt does not reach all that a config decides, such as a window. So the model is built again from
// the recorded settings, and the formulas are compared. Returns the first stage that differs, or nothing.
std::string find_first_reconfigured_stage(Case test_case, const Model& model, const std::string& settings) {
  if (settings.empty() || settings == describe_settings(test_case)) return {};
  try {
    const Json recorded = Json::parse(settings);
    test_case.checkpoint.config = std::make_shared<Json>(recorded.at("config"));
    test_case.options = {recorded.at("dtype") == "fp16" ? Format::fp16 : Format::bf16,
                         recorded.at("overrides")};
    const Model original = test_case.load_model();
    const auto is_same_stage = [](const Stage& a, const Stage& b) {
      return a.name == b.name && to_text(a.formula) == to_text(b.formula);
    };
    const auto changed = std::ranges::mismatch(model.stages, original.stages, is_same_stage).in1;
    return changed == model.stages.end() ? "" : changed->name;
  } catch (const std::exception&) {
    return model.stages.front().name;  // the recorded config does not fit these tensors
  }
}

}  // namespace

std::string describe_settings(const Case& test_case) {
  return Json{{"config", *test_case.checkpoint.config},
              {"dtype", get_name(test_case.load_model().dtype)},
              {"overrides", test_case.options.overrides}}
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::map<std::string, std::string> compute_stage_digests(const Model& model, std::span<const Index> tokens,
                                                         const Operators& operators,
                                                         const Progress& progress) {
  std::vector<Digest> digests(model.stages.size());
  for (Forward pass(model, tokens, operators, {.progress = progress}); const auto rows = pass.next();) {
    if (rows->is_provisional) continue;
    digests[rows->stage->index].add(to_traced_layout(*rows, std::ssize(tokens)));
  }
  std::map<std::string, std::string> by_name;
  for (const Stage& stage : model.stages) by_name[stage.name] = digests[stage.index].hex();
  return by_name;
}

CaseDigests record_digests(const Case& test_case, const Progress& progress) {
  return {test_case.tokens, compute_digest(test_case.checkpoint.tensors, progress),
          compute_stage_digests(test_case.load_model(), test_case.tokens, Reference(), progress)};
}

std::string find_first_changed_stage(const Model& model, const std::map<std::string, std::string>& golden,
                                     const std::map<std::string, std::string>& actual) {
  for (const Stage& stage : model.stages) {
    if (!golden.contains(stage.name) || golden.at(stage.name) != actual.at(stage.name)) return stage.name;
  }
  for (const auto& [name, digest] : golden) {
    if (!actual.contains(name)) return name;
  }
  return {};
}

std::string to_text(const DigestFile& file) {
  return Json{{"format_version", kDigestFormatVersion}, {"digest", "xxh3-128"}, {"cases", file}}.dump(1) +
         "\n";
}

DigestFile parse_digests(std::string_view text, std::string_view origin) {
  const Json file = parse_json(text, origin);
  try {
    require_format_version(file, kDigestFormatVersion, origin);
    return file.at("cases").get<DigestFile>();
  } catch (const Json::exception& error) {
    fail("{}: is not a file of digests: {}", origin, error.what());
  }
}

const DigestFile& get_builtin_digests() {
  static const DigestFile merged = [] {
    DigestFile cases;
    for (const char* text : {
#include "digests.json.inc"
         })
      cases.merge(parse_digests(text, "the built-in digests"));
    return cases;
  }();
  return merged;
}

void add_digest_check(Checks& checks, const std::string& name, const CaseSource& source,
                      const CaseDigests& golden) {
  checks.push_back(
      {"golden/" + name, [source, golden](CheckRun& run) {
         const Case test_case = source(0);
         const Model model = test_case.load_model();
         run.expect(!golden.stages.empty(), "no digests are recorded for {}", test_case.name);
         if (golden.stages.empty()) return;
         check_tokens(golden.tokens, model.vocabulary_size, "the recorded prompt");
         const auto actual = compute_stage_digests(compile_model(run.get_fastest(), model), golden.tokens,
                                                   run.get_fastest(), run.progress);
         const std::string changed_stage = find_first_changed_stage(model, golden.stages, actual);
         const bool same_weights = compute_digest(test_case.checkpoint.tensors) == golden.weights;
         run.expect(changed_stage.empty(), "{} is the first stage that moved from its golden digest; {}",
                    changed_stage,
                    same_weights ? "the weights are the same, so the code, the config or an option changed"
                                 : "the weights are not those recorded");
         run.expect(same_weights,
                    "the weights are not those recorded, though the recorded prompt does not show it");
         const std::string reconfigured = find_first_reconfigured_stage(test_case, model, golden.settings);
         run.expect(
             reconfigured.empty(),
             "the config or an option changes the formula of {}, though the recorded prompt does not show it",
             reconfigured);
         run.result.compared = std::ssize(actual);
         run.result.summary = format_text("{} stages on {} tokens", actual.size(), golden.tokens.size());
       }});
}

}  // namespace ulpgate
