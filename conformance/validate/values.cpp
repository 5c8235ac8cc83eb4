
#include <cmath>
#include <ranges>

#include "conformance/validate/inspection.h"
#include "conformance/validate/scan.h"
#include "core/parallel.h"
#include "core/text.h"
#include "files/quantized/quantization.h"
#include "files/zip_archive.h"
#include "kernels/rounding.h"

namespace ulpgate {
namespace {

// An attention mask may be -inf, and a training state's best loss starts at inf.
bool may_be_infinite(const std::string& name, const Tensor& tensor, bool is_auxiliary) {
  return name.substr(name.rfind('.') + 1).contains("mask") ||
         (is_auxiliary && tensor.size() == 1 && !name.ends_with("scale"));
}

// Returns false after adding a finding.
bool check_finite(const Tensor& tensor, const ValueScan& scan, bool allows_infinity, Problems& findings) {
  if (scan.nans == 0 && (scan.infinities == 0 || allows_infinity)) return true;
  findings.push_back(make_finding(
      "non-finite", tensor,
      format_text("has {} NaN and {} infinite values; the first is at {}", scan.nans, scan.infinities,
                  describe(unravel_index(scan.first_non_finite, tensor.shape)))));
  return false;
}

// A scale that is not finite is the fault, rather than the values that it decodes.
bool check_parameters(const Tensor& tensor, Problems& findings) {
  return !tensor.quantization ||
         std::ranges::all_of(tensor.quantization->parameters, [&](const Tensor& parameter) {
           return check_finite(parameter, scan_values(parameter, 0), false, findings);
         });
}

// A complex number as its two parts.
Tensor view_as_real(Tensor tensor) {
  if (tensor.dtype != "C64" && tensor.dtype != "C128") return tensor;
  tensor.dtype = tensor.dtype == "C64" ? "F32" : "F64";
  tensor.shape.push_back(2);
  return tensor;
}

bool is_matrix(const Tensor& tensor) {
  return std::ranges::count_if(tensor.shape, [](Index extent) { return extent > 1; }) >= 2;
}

// True if a quantized tensor's scales and first values show that decoding the rest would find nothing.
bool is_unremarkable(const Tensor& tensor) {
  return tensor.quantization && bound_magnitude(tensor) <= get_max_finite(Format::fp16) &&
         get_max_magnitude(read_floats(tensor, {0, std::min<Index>(tensor.size(), 256)})) > 0;
}

void check_weight(const Inspection& inspection, const std::string& name, const Tensor& tensor,
                  Problems& findings) {
  if (is_unremarkable(tensor)) return;
  const std::optional<Format> loaded = inspection.get_load_format(name);
  const int k = inspection.get_halving_count(name) - inspection.get_stored_halving_count(name);
  // bf16 has the range of fp32, so there is no format to advise instead.
  const bool counts_subnormals = loaded == Format::fp16 && !tensor.quantization;
  const ValueScan scan = scan_values(tensor, counts_subnormals ? std::ldexp(get_min_normal(*loaded), k) : 0);
  const auto report = [&](const char* rule, std::string message) {
    findings.push_back(make_finding(rule, tensor, std::move(message)));
  };
  if (!check_finite(tensor, scan, !loaded && may_be_infinite(name, tensor, false), findings)) return;
  if (scan.is_all_zero() && tensor.size() > 0 && is_matrix(tensor)) {
    const bool is_head =
        inspection.find_spec(name) != nullptr && !inspection.find_spec(name)->tied_name.empty();
    report(loaded || is_head          ? "all-zero"
           : inspection.table.empty() ? "all-zero-suspected"
                                      : "all-zero-unused",
           "is all zeros");
  }
  const bool is_half_run = inspection.table.empty()
                               ? inspection.options.dtype == Format::fp16 ||
                                     (!inspection.options.dtype && inspection.get_stated_dtype() == "float16")
                               : loaded == Format::fp16;
  if (is_half_run && std::isinf(kernels::round_nearest(Format::fp16, scan.largest)) &&
      !may_be_infinite(name, tensor, false))
    report("overflows-dtype", format_text("reaches {:.6g}, which is infinite in fp16", scan.largest));
  // A valid matrix that is rescaled has up to 8% of them, and loses far less than its rounding noise.
  const double fraction = static_cast<double>(scan.tiny) / static_cast<double>(tensor.size());
  if (fraction > 0.1) {
    report("subnormal",
           format_text("{} of its values ({:.2g}%) are subnormal in fp16{}", scan.tiny, 100 * fraction,
                       k > 0 ? format_text(" once rescaling divides them by {}", std::ldexp(1.0, k)) : ""));
  }
  if (loaded == Format::fp32 && inspection.table.at(name).published == Format::fp32 &&
      is_16_bit(*tensor.format())) {
    report("downcast", format_text("is stored in {}, but the model uses all of its fp32 bits",
                                   get_name(*tensor.format())));
  }
}

// A matrix of integers that is no mask or index must be the codes of some quantization.
bool has_unread_values(const Tensors& tensors, const std::string& name, const Tensor& tensor) {
  return is_undecodable(tensor) || (tensor.dtype != "BOOL" && tensor.dtype != "I64" && is_matrix(tensor) &&
                                    !is_derived_buffer(tensors, name));
}

void check_checksums(const std::vector<Checksum>& checksums, Problems& findings) {
  std::vector<std::uint32_t> actual(checksums.size());
  parallel_for_each(std::ssize(checksums), 1, [&](Index i) {
    stop_if_interrupted();
    actual[i] = compute_crc32(checksums[i].bytes);
  });
  for (const auto& [checksum, crc] : std::views::zip(checksums, actual)) {
    if (crc == checksum.expected) continue;
    findings.push_back(make_finding(
        "checksum", checksum.bytes,
        format_text("has changed since it was saved: its CRC-32 is {:08x}, and the archive records {:08x}",
                    crc, checksum.expected)));
  }
}

}  // namespace

void check_values(const Inspection& inspection, const Progress& progress, Validation& result) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  progress("verifying checksums", 0);
  check_checksums(checkpoint.checksums, result.findings);

  double total = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) total += static_cast<double>(tensor.size());
  std::map<std::string, Index> unread_tensor_counts;
  Index unread_count = 0;
  for (const auto& [name, stored] : checkpoint.tensors) {
    progress("scanning " + name, static_cast<double>(result.values_scanned) / total);
    const Tensor tensor = view_as_real(stored);
    const bool has_finite_parameters = check_parameters(tensor, result.findings);
    if (tensor.format()) {
      if (has_finite_parameters) check_weight(inspection, name, tensor, result.findings);
      result.values_scanned += tensor.size();
    } else if (has_unread_values(checkpoint.tensors, name, tensor)) {
      ++unread_tensor_counts[tensor.quantization ? tensor.quantization->name : tensor.dtype];
      // Packed codes have about 4 bits.
      unread_count += std::max(tensor.size(), 2 * tensor.bytes());
    }
  }
  for (const auto& [kind, count] : unread_tensor_counts)
    result.unchecked.push_back(format_text("the values of {} in {}", format_count(count, "tensor"), kind));
  if (unread_count >= result.values_scanned)
    result.gaps.emplace_back(result.values_scanned == 0 ? "no value could be read"
                                                        : "most values could not be read");

  for (const auto& [name, stored] : checkpoint.auxiliary) {
    const Tensor tensor = view_as_real(stored);
    if (!tensor.format()) continue;
    check_finite(tensor, scan_values(tensor, 0), may_be_infinite(name, tensor, true), result.findings);
    result.values_scanned += tensor.size();
  }
}

}  // namespace ulpgate
