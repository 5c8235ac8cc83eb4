#include "conformance/drift/request.h"

namespace ulpgate {

std::variant<Drift, ExportComparison> run_drift_request(DriftRequest request) {
  DriftOptions& options = request.options;
  const Corpus& corpus = request.corpus;
  if (!request.source && (request.models.size() != 1 || request.is_attributed))
    fail("{} needs the source; pass it with --against",
         request.is_attributed ? "attribution" : "a comparison of several exports");
  const bool is_corpus = corpus.size() > 1 || request.window_length ||
                         (request.is_text && std::ssize(corpus.at(0)) > kDefaultWindowLength);
  if (!request.source && !is_corpus && !request.max_kl) {
    if (!corpus.empty()) options.tokens = corpus[0];
    return measure_drift(request.models[0], request.run, options);
  }
  if (const std::string storage = find_quantization_name(request.models.at(0));
      !request.source && !storage.empty())
    fail("{}: is quantized ({}), and only its source shows what that costs; pass it with --against",
         request.models[0].path, storage);
  const bool has_both_dtypes = std::erase(options.comparisons, "dtype") > 0;
  if (options.baseline || options.precision_bits > 0 || !options.comparisons.empty())
    fail(
        "--baseline, --precision and any --compare but dtype take one model and one prompt, with neither "
        "--against nor --max-kl");
  if (options.port && request.window_length) fail("a trace cannot be cut into windows");
  return compare_exports(request.get_source(), request.models, request.run,
                         {.corpus = std::move(request.corpus),
                          .seeded_length = options.seeded_length,
                          .window_length = request.window_length.value_or(kDefaultWindowLength),
                          .has_both_dtypes = has_both_dtypes,
                          .is_attributed = request.is_attributed,
                          .port = std::move(options.port),
                          .max_kl = request.max_kl,
                          .seed = options.seed,
                          .progress = options.progress,
                          .backend = options.backend});
}

}  // namespace ulpgate
