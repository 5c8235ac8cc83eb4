#include "conformance/validate/inspection.h"

namespace ulpgate {

std::vector<Rule> list_rules() {
  using enum Severity;
  constexpr std::string_view kExportAgain = "Export the checkpoint again.";
  std::vector<Rule> rules = {
      {"file-missing", error, "Copy or download the whole directory."},
      {"dangling-link", error, "Copy the directory with its links followed (cp -L), or download it again."},
      {"lfs-pointer", error, "Run git lfs pull."},
      {"truncated", error, "Download or export the file again, and check the disk's free space."},
      {"header", error, kExportAgain},
      {"offsets-overlap", error, kExportAgain},
      {"offsets-out-of-range", error, kExportAgain},
      {"unclaimed-bytes", error, "Download or export the file again."},
      {"checksum", error, "Download or save the file again."},
      {"format-unsupported", warning, "Validate it as safetensors, PyTorch or little-endian GGUF."},
      {"file-misnamed", error, "Rename it: loaders choose the format by the extension."},
      {"safetensors-header", error, "Save it with the safetensors library, which rejects this header."},
      {"gguf-layout", error, "Write it with the gguf package: llama.cpp rejects this file."},
      {"gguf-split", error, "Split it again with llama-gguf-split, and keep the names of the parts."},
      {"gguf-key", error, "Convert it again: llama.cpp does not load this file."},
      {"gguf-tensor-type", error, "Store it as F32."},
      {"pickle-protocol", error, "Save it with the default pickle protocol."},
      {"duplicate-name", error, "Export it once: loaders differ in which copy they take."},
      {"pickle-forbidden", error,
       "Do not load this file. Have it saved as a plain state dict, or as safetensors."},
      {"index", error, "Save the shards and their index together."},
      {"index-escapes", error, "Name only files inside the directory."},
      {"index-stale", error, "Save the shards and their index together."},
      {"index-omits", error, "Save the shards and their index together."},
      {"quantization-state", error, "Quantize and save the checkpoint again."},

      {"config-unreadable", error, "Save it as UTF-8 JSON, with no byte-order mark."},
      {"config-missing", error, "Copy the field from the source's config."},
      {"config-value", error, "Restore the source's value."},
      {"quantization-config", error, "Use the config that was saved with these weights."},
      {"dtype-conflict", warning, "Keep one of the two fields."},
      {"dtype-mismatch", warning, "State the dtype that the model is meant to run in."},
      {"tokenizer-unreadable", error, "Save the tokenizer again."},
      {"vocabulary-size", error, "Use this model's tokenizer, or resize its embedding."},
      {"token-id", error, "Use the id that the tokenizer has for this token."},
      {"source-inconsistent", warning, "The export did not cause this; correct the source."},
      {"config-unsupported", warning, "The config may be valid, but ulpgate cannot run such a model."},
      {"tensor-missing", error, kExportAgain},
      {"tensor-unexpected", error, "Remove or rename it, or correct the config."},
      {"tensor-shape", error, "Use the config that belongs to these weights."},
      {"tensor-transposed", error, "Transpose the tensor."},
      {"tensor-dtype", error, "Store it as floating-point numbers, or with the scales that decode it."},
      {"tensor-undecodable", warning, "Validate the checkpoint from which it was quantized."},
      {"non-finite", error, "Export from a valid source, in a format that holds its range."},
      {"all-zero", error, "Check that the exporter loaded this weight."},
      {"all-zero-unused", warning, "Check that it is meant to be zero."},
      {"all-zero-suspected", warning, "Check that it is meant to be zero, or compare it with its source."},
      {"tied-head-differs", error, "Make it a copy of the embedding, or untie the two in the config."},
      {"downcast", error, "Keep it in the source's format."},
      {"overflows-dtype", error, "Run it in bf16."},
      {"subnormal", warning, "Run it in bf16."},

      {"architecture-changed", error, "Check that this is the right source."},
      {"config-changed", error, "Restore the source's value."},
      {"dtype-changed", warning, "Check that the model is meant to run in this dtype."},
      {"tokenizer-changed", error, "Use the source's tokenizer."},
      {"source-tensor-missing", error, kExportAgain},
      {"source-tensor-absent", error, "Remove or rename it, or check that this is the right source."},
      {"source-differs", error, "Check that this is the right source, and export again."},
      {"source-truncated", error, "Cast with rounding to nearest."},
      {"source-scaled", error, "Export the weights as the source has them."},
      {"saved-after-inference", error, "Load the source afresh, and save it before running it."},
      {"fold-mismatch", error, "Either fold each scale, rounded to bf16, and drop it, or do neither."},
      {"cast-loses-bits", warning, "Store it in the source's format, or in the run's."},

      {"forward-overflow", error, "Run it in bf16; ulpgate drift shows the headroom of every stage."},
      {"forward-non-finite", error, "Check the weights and the config fields that this stage reads."},
  };
  for (const Family* family : list_families()) rules.append_range(family->list_rules());
  return rules;
}

}  // namespace ulpgate
