#include "conformance/kernel_check/saved_case.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "core/digest.h"
#include "core/operators/tensor_call.h"
#include "files/json.h"
#include "files/safetensors.h"

namespace ulpgate {
namespace {

// Calls visit(name, field) for each option but the result's format.
void visit_options(auto& options, const auto& visit) {
  visit("eps", options.epsilon);
  visit("groups", options.groups);
  visit("scale", options.scale);
  visit("window", options.window);
  visit("a", options.a);
  visit("b", options.b);
  visit("c", options.c);
  visit("causal", options.causal);
  visit("softcap", options.softcap);
  visit("interleaved", options.interleaved);
  visit("uses_tanh", options.uses_tanh);
}

Format parse_stored_format(const std::string& dtype) {
  const auto* spec = std::ranges::find(
      kFormatSpecs, dtype, [](const FormatSpec& entry) { return entry.storage.safetensors_name; });
  if (spec == kFormatSpecs.end() || dtype.empty())
    fail("the dtype {} is not that of an operator's input", format_excerpt(Json(dtype)));
  return static_cast<Format>(spec - kFormatSpecs.begin());
}

}  // namespace

std::filesystem::path write_saved_case(const std::filesystem::path& directory, const SavedCase& saved) {
  const OperatorCall& call = saved.call;
  Json options = Json::object();
  visit_options(call.options,
                Overloaded{[&](const char* name, const std::optional<double>& value) {
                             if (value) options[name] = *value;
                           },
                           [&](const char* name, const auto& value) { options[name] = value; }});
  if (call.options.format) options["out_dtype"] = get_storage(*call.options.format).safetensors_name;
  const Metadata metadata = {{"operator", call.name},
                             {"options", options.dump()},
                             {"memory_layout", std::string(get_name(saved.layout))}};
  Digest digest;
  for (const std::string& text : metadata | std::views::values) digest.add(std::as_bytes(std::span(text)));
  Tensors tensors;
  for (const auto& [spec, view] :
       std::views::zip(get_operator(call.name).inputs, to_tensors(call, saved.first_shape))) {
    const std::string name(spec.name);
    const Matrix elements = view.to_matrix(1);
    tensors[name] = Tensor::from_matrix(name, view.shape, elements);
    digest.add(std::span(elements.at(0), elements.bytes()));
    digest.add(std::as_bytes(std::span(view.shape)));
  }
  std::filesystem::create_directories(directory);
  std::filesystem::path path =
      directory / format_text("ulpgate-{}-{}.safetensors", call.name, digest.hex().substr(0, 12));
  write_safetensors(path, tensors, metadata);
  return path;
}

SavedCase read_saved_case(const std::filesystem::path& path) {
  Metadata metadata;
  const Tensors tensors = read_safetensors(path, &metadata);
  try {
    if (!metadata.contains("operator"))
      fail("has no operator in its metadata; expected a file that check_kernel saved");
    const Json stored = parse_json(metadata["options"], "options");
    OperatorOptions options;
    visit_options(options, Overloaded{[&](const char* name, std::optional<double>& value) {
                                        if (stored.contains(name)) value = stored[name].get<double>();
                                      },
                                      [&](const char* name, auto& value) { stored.at(name).get_to(value); }});
    if (stored.contains("out_dtype"))
      options.format = parse_stored_format(stored["out_dtype"].get<std::string>());

    std::vector<std::optional<TensorView>> inputs;
    Shape first_shape;
    for (const InputSpec& spec : get_operator(metadata["operator"]).inputs) {
      const auto found = tensors.find(spec.name);
      if (found == tensors.end()) break;
      const Tensor& tensor = found->second;
      const Bytes bytes = tensor.fetch({0, tensor.bytes()});
      const Matrix elements(parse_stored_format(tensor.dtype), 1, tensor.size());
      std::ranges::copy(bytes.span, elements.at(0));
      if (inputs.empty()) first_shape = tensor.shape;
      inputs.emplace_back(TensorView::from_matrix(elements, tensor.shape));
    }
    const std::vector<std::string> layout_names(kMemoryLayoutNames.begin(), kMemoryLayoutNames.end());
    return {
        TensorCall(metadata["operator"], inputs, options).get_calls().front(),
        static_cast<MemoryLayout>(find_name_index("memory_layout", metadata["memory_layout"], layout_names)),
        first_shape};
  } catch (const std::exception& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace ulpgate
