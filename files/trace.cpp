#include "files/trace.h"

#include "files/safetensors.h"

namespace ulpgate {

void write_trace(const std::filesystem::path& path, const Model& model, std::span<const Index> tokens,
                 const Operators& operators, const ForwardOptions& options) {
  const Index count = std::ssize(tokens);
  Forward pass(model, tokens, operators, options);
  std::vector<Tensor> layout = {{"input_ids", "I64", {count}, {}, {}}};
  for (const Stage& stage : model.stages) {
    if (!options.selected(stage)) continue;
    layout.push_back({stage.name,
                      std::string(get_storage(stage.format()).safetensors_name),
                      stage.get_traced_shape(count),
                      {},
                      {}});
  }
  SafetensorsWriter writer(path, std::move(layout),
                           {{"format_version", std::to_string(kTraceFormatVersion)},
                            {"architecture", model.architecture},
                            {"dtype", std::string(get_name(model.dtype))}});
  writer.write("input_ids", 0, std::as_bytes(tokens));
  while (const std::optional<StageRows> rows = pass.next()) {
    if (rows->is_provisional) continue;
    const Matrix elements = canonicalize_nans(to_traced_layout(*rows, count));
    const Index offset = rows->stage->formula->is_summary()
                             ? 0
                             : rows->rows.begin * elements.cols() * elements.element_bytes();
    writer.write(rows->stage->name, offset, {elements.at(0), static_cast<std::size_t>(elements.bytes())});
  }
  writer.commit();
}

}  // namespace ulpgate
