#include <cmath>
#include <nlohmann/json.hpp>

#include "conformance/validate/inspection.h"
#include "files/gguf.h"
#include "models/rwkv6/rwkv6.h"

namespace ulpgate::rwkv6 {
namespace {

// log2 of the RMS of a matrix's first values; NaN if there is none to read.
double measure_log_rms(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end() || !found->second.format()) return kNaN;
  const Matrix first = found->second.read_rows({0, 1}, std::min<Index>(found->second.size(), 1 << 18));
  Distance distance;
  distance.add(first, first);
  return std::log2(distance.squared_size / static_cast<double>(distance.count)) / 2;
}

double compute_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// Weights saved after inference are one bit smaller after each rescale boundary, in both matrices.
void detect_divided_weights(const Tensors& tensors, const Config& config, Problems& findings) {
  const Index n = config.rescale_every;
  if (n == 0 || config.stored_rescale_every > 0 || !config.has_valid_shapes) return;
  std::vector<double> inner_steps;
  std::vector<double> boundary_steps;
  for (Index layer = 1; layer < config.layer_count; ++layer) {
    for (const std::string_view matrix : kRescaledMatrices) {
      const double step = measure_log_rms(tensors, get_layer_tensor_name(layer, matrix)) -
                          measure_log_rms(tensors, get_layer_tensor_name(layer - 1, matrix));
      if (std::isfinite(step)) (layer % n == 0 ? boundary_steps : inner_steps).push_back(step);
    }
  }
  const double trend = compute_median(inner_steps);
  const double drop = trend - compute_median(boundary_steps);
  const auto first = tensors.find(get_layer_tensor_name(n, kRescaledMatrices[0]));
  if (boundary_steps.empty() || drop < 0.6 || first == tensors.end()) return;
  // The evidence is clear if every boundary has a step of one bit, and hardly any other layer does.
  const auto is_halving = [&](double step) { return std::abs(trend - step - 1) < 0.3; };
  const bool is_clear = std::ranges::all_of(boundary_steps, is_halving) && !inner_steps.empty() &&
                        10 * std::ranges::count_if(inner_steps, is_halving) <= std::ssize(inner_steps);
  findings.push_back(
      make_finding(is_clear ? "divided-twice" : "divided-twice-suspected", first->second,
                   format_text("and the other rescaled matrices shrink by {:.2g}x at each multiple of "
                               "rescale_every, as if saved after inference; loading would divide them again",
                               std::exp2(drop))));
}

// ulpgate takes these sizes from the tensors, but the loaders take them from the config.
void check_stated_size(const Checkpoint& checkpoint, const std::string& field, const Json& stated,
                       Index actual, Problems& findings) {
  if (stated.is_null() || stated == actual || !checkpoint.lost.empty()) return;
  findings.push_back({"tensor-shape", checkpoint.config_file, field,
                      format_text("is {}, but the tensors have {}", format_excerpt(stated), actual)});
}

void check_gguf_export(const Checkpoint& checkpoint, const Config& config, Problems& findings) {
  const GgufHeader& header = *checkpoint.gguf;
  for (const char* key : {"block_count", "embedding_length", "feed_forward_length", "wkv.head_size",
                          "time_mix_extra_dim", "time_decay_extra_dim", "attention.layer_norm_epsilon"}) {
    const std::string name = format_text("rwkv6.{}", key);
    if (!header.fields.contains(name))
      findings.push_back({"gguf-key", checkpoint.config_file, name, "is missing"});
  }
  for (const auto& [key, actual] : {std::pair("feed_forward_length", config.intermediate_size),
                                    {"time_mix_extra_dim", config.mix_rank},
                                    {"time_decay_extra_dim", config.decay_rank}})
    check_stated_size(checkpoint, format_text("rwkv6.{}", key), header.get_parameter(key), actual, findings);
  for (const auto& [name, tensor] : header.tensors) {
    if (tensor.dtype != "F32" &&
        (name.ends_with("time_mix_first.weight") || name.ends_with("lerp_fused.weight")))
      findings.push_back({"gguf-tensor-type", checkpoint.config_file, name,
                          format_text("is {}, but llama.cpp reads it as F32", tensor.dtype)});
  }
}

}  // namespace

std::vector<Rule> list_rules() {
  using enum Severity;
  return {
      {"converted-by-chatrwkv", error, "Use the .pth file from which it was converted."},
      {"fp16-without-rescaling", warning, "Set rescale_every to 6, or run it in bf16."},
      {"divided-twice", error, "Load the source afresh, and save it before running it.", true},
      {"divided-twice-suspected", warning,
       "Compare it with its source (--against), and save models before running them.", true},
      {"rescale-every-changed", error, "Restore the source's value."},
  };
}

void check_export(const Inspection& inspection, Problems& findings) {
  Problems already_reported;
  const Config config = read_config(inspection.checkpoint, inspection.options, already_reported);
  if (std::ranges::contains(already_reported, kUnsupportedRule, &Problem::rule)) return;
  if (config.dtype == Format::fp16 && config.rescale_every == 0) {
    findings.push_back({"fp16-without-rescaling", inspection.checkpoint.config_file, "rescale_every",
                        "is off in an fp16 run, so the residual stream of a deep model can overflow"});
  }
  const Checkpoint& checkpoint = inspection.checkpoint;
  detect_divided_weights(checkpoint.tensors, config, findings);
  if (!config.has_valid_shapes) return;
  if (checkpoint.gguf) return check_gguf_export(checkpoint, config, findings);
  check_stated_size(checkpoint, "intermediate_size", inspection.get_field("intermediate_size"),
                    config.intermediate_size, findings);
}

}  // namespace ulpgate::rwkv6
