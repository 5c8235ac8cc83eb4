#include "conformance/provenance.h"

#include <nlohmann/json.hpp>

#include "core/digest.h"
#include "core/parallel.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

std::string digest_bytes(std::span<const std::byte> bytes) {
  Digest digest;
  digest.add(bytes);
  return digest.hex();
}

}  // namespace

std::string_view get_version() {
  return
#include "version.inc"
      ;
}

std::string compute_digest(const Tensors& tensors, const Progress& progress) {
  constexpr Index kPieceBytes = 4 << 20;
  std::string summary;
  double done = 0;
  for (const auto& entry : tensors) {
    const Tensor& tensor = entry.second;
    stop_if_interrupted();
    progress("digest of the weights", done++ / static_cast<double>(tensors.size()));
    std::vector<std::string> pieces(ceil_div(tensor.bytes(), kPieceBytes));
    parallel_for(tensor.bytes(), kPieceBytes, [&](Range bytes) {
      pieces[bytes.begin / kPieceBytes] = digest_bytes(tensor.fetch(bytes).span);
    });
    summary += entry.first + tensor.dtype + describe(tensor.shape);
    for (const std::string& piece : pieces) summary += piece;
  }
  return digest_bytes(std::as_bytes(std::span(summary)));
}

std::string compute_digest(std::span<const Index> tokens) { return digest_bytes(std::as_bytes(tokens)); }

void record_backend(Provenance& provenance, const Backend& backend) {
  provenance.cpu_paths.push_back(backend.get_name());
  if (const auto* cuda = dynamic_cast<const Cuda*>(&backend))
    provenance.device = {cuda->get_device_name(), cuda->get_cpu_result_count()};
}

std::string compute_config_digest(const Json& config) {
  const std::string text = config.dump(-1, ' ', true, Json::error_handler_t::replace);
  return digest_bytes(std::as_bytes(std::span(text)));
}

}  // namespace ulpgate
