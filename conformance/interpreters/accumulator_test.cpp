#include "conformance/interpreters/accumulator.h"

#include <cstdlib>

#include "conformance/interpreters/emulation.h"
#include "conformance/interpreters/intervals.h"
#include "core/operators/hard_calls.h"
#include "files/safetensors.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

struct Hardware {
  std::string name;  // GPU.FORMAT
  Accumulator accumulator;
  int min_exponent;
};

// An e5m2 is the high byte of an fp16. The fields of an e4m3 fit one bit lower, with a bias that is 8 less.
Matrix read_operands(const Tensor& tensor) {
  if (tensor.format()) return tensor.read();
  const auto bytes = tensor.fetch({0, tensor.bytes()});
  return Matrix::generate(Format::fp32, tensor.shape[0], tensor.shape[1], [&](Index r, Index c) {
    const auto bits = static_cast<std::uint64_t>(bytes.span[r * tensor.shape[1] + c]);
    return tensor.dtype == "F8_E5M2" ? decode(Format::fp16, bits << 8)
                                     : 256 * decode(Format::fp16, (bits & 0x80) << 8 | (bits & 0x7f) << 7);
  });
}

TEST(Accumulator, ReproducesMeasuredTensorCores) {
  const char* directory = std::getenv("ULPGATE_OUTSIDE_DATA");
  if (directory == nullptr)
    GTEST_SKIP()
        << "ULPGATE_OUTSIDE_DATA does not name the directory of tensor-core-measurements*.safetensors";
  Tensors data;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (entry.path().filename().string().starts_with("tensor-core-measurements"))
      data.merge(read_safetensors(entry.path()));
  }
  Index case_count = 0;
  for (const auto& [name, accumulator, min_exponent] :
       std::vector<Hardware>{{"v100.fp16", {4, 23}, -14},
                             {"a100.bf16", kA100Accumulator, -126},
                             {"a100.fp16", kA100Accumulator, -14},
                             {"a100.tf32", {4, 24}, -126},
                             {"h100.bf16", kH100Accumulator, -126},
                             {"h100.fp16", kH100Accumulator, -14},
                             {"h100.tf32", {4, 25}, -126},
                             {"b200.bf16", kH100Accumulator, -126},
                             {"b200.fp16", kH100Accumulator, -14},
                             {"b200.tf32", {4, 25}, -126},
                             {"h100.e4m3", {32, 13}, -6},
                             {"h100.e5m2", {32, 13}, -14},
                             {"ada.e4m3", {16, 13}, -6},
                             {"ada.e5m2", {16, 13}, -14}}) {
    const auto read = [&](const char* part) { return read_operands(data.at(name + part)); };
    const Matrix a = read(".a"), b = read(".b"), c = read(".c");
    const Matrix modelled = Matrix::generate(Format::fp32, 1, a.rows(), [&](Index, Index i) {
      std::vector<float> left(a.cols()), right(a.cols());
      a.read(i, {0, a.cols()}, left.data());
      b.read(i, {0, a.cols()}, right.data());
      return accumulator.add_products(left, right, min_exponent, static_cast<float>(c.get(0, i)));
    });
    EXPECT_TRUE(has_same_bits(read(".d"), modelled)) << name;
    case_count += a.rows();
  }
  EXPECT_EQ(case_count, 70'000);
}

Index count_violations(const Accumulator& bounded, const Accumulator& emulated) {
  Random random(1);
  const OperatorCall call =
      make_hard_linear(Pattern::positive, Format::bf16, Format::fp32, 4, 16, 512, random);
  const Matrix bounds = run_operator(Intervals({.accumulator = bounded}), call);
  const Matrix actual = run_operator(*emulate_in_fp32(on_tensor_cores(emulated)), call);
  Index count = 0;
  for (Index r = 0; r < actual.rows(); ++r) {
    for (Index c = 0; c < actual.cols(); ++c)
      count += get_interval(bounds, r, c).contains(actual.get(r, c)) ? 0 : 1;
  }
  return count;
}

TEST(Accumulator, DrivesBothTheIntervalsAndTheEmulation) {
  constexpr Accumulator kNarrow{32, 13};
  constexpr Accumulator kPromoted{32, 13, 128};
  for (const Accumulator& accumulator : {kA100Accumulator, kH100Accumulator, kNarrow, kPromoted})
    EXPECT_EQ(count_violations(accumulator, accumulator), 0) << accumulator.kept_bits;
  EXPECT_EQ(count_violations(kAnyFp32Accumulator, kH100Accumulator), 0);
  EXPECT_GT(count_violations(kAnyFp32Accumulator, kNarrow), 0);
  EXPECT_LT(kPromoted.get_error_bound(512), kNarrow.get_error_bound(512) / 3);
}

}  // namespace
}  // namespace ulpgate::testing
