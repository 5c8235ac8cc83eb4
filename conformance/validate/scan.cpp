#include "conformance/validate/scan.h"

#include <cmath>
#include <cstring>

#include "core/parallel.h"
#include "core/progress.h"

namespace ulpgate {
namespace {

constexpr Index kTaskElements = 1 << 17;
constexpr Index kRunElements = 1 << 14;  // so that a count fits in 16 bits

// As integers, magnitudes keep their order, so the common case needs no decoding and vectorizes.
template <typename Bits>
void scan_run(const Matrix& elements, Range run, Index first, double tiny_below, ValueScan& scan) {
  const auto threshold = static_cast<Bits>(encode(elements.format(), tiny_below));
  const std::byte* bytes = elements.at(run.begin);
  Bits largest = 0;
  std::make_unsigned_t<Bits> below = 0;
  std::make_unsigned_t<Bits> zeros = 0;
  for (Index i = 0, count = run.size(); i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
    const auto size = static_cast<Bits>(bits & std::numeric_limits<Bits>::max());
    largest = std::max(largest, size);
    below += size < threshold;
    zeros += size == 0;
  }
  scan.tiny += threshold > 0 ? below - zeros : 0;
  if (const double size = decode(elements.format(), largest); std::isfinite(size)) {
    scan.largest = std::max(scan.largest, size);
    return;
  }
  for (Index i = run.begin; i < run.end; ++i) {
    const double size = std::abs(elements.get(i, 0));
    if (std::isfinite(size)) {
      scan.largest = std::max(scan.largest, size);
      continue;
    }
    ++(std::isnan(size) ? scan.nans : scan.infinities);
    if (scan.first_non_finite < 0) scan.first_non_finite = first + i;
  }
}

}  // namespace

ValueScan scan_values(const Tensor& tensor, double tiny_below) {
  stop_if_interrupted();
  std::vector<ValueScan> parts(ceil_div(tensor.size(), kTaskElements));
  parallel_for(tensor.size(), kTaskElements, [&](Range task) {
    const Matrix elements = tensor.read_rows(task, 1);
    const auto scan = elements.element_bytes() == 2   ? scan_run<std::int16_t>
                      : elements.element_bytes() == 4 ? scan_run<std::int32_t>
                                                      : scan_run<std::int64_t>;
    for_each_block({0, task.size()}, kRunElements, [&](Range run) {
      scan(elements, run, task.begin, tiny_below, parts[task.begin / kTaskElements]);
    });
  });
  ValueScan total;
  for (const ValueScan& part : parts) {
    total = {std::max(total.largest, part.largest), total.tiny + part.tiny, total.nans + part.nans,
             total.infinities + part.infinities,
             total.first_non_finite >= 0 ? total.first_non_finite : part.first_non_finite};
  }
  return total;
}

}  // namespace ulpgate
