// Writes linear maps with conforming and with faulty outputs, for judge_study.py: judge_cases SEED OUTPUT

#include "conformance/faults/fault.h"
#include "core/operators/hard_calls.h"
#include "core/text.h"
#include "files/safetensors.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

void add_case(Format format, Pattern pattern, Index depth, Random& random, Tensors& file) {
  OperatorCall call = make_hard_linear(pattern, format, format, 16, 128, depth, random);
  // Weights of a usual size, so that no result overflows fp16.
  call.inputs[1] =
      Kernels().apply(Scalar::multiply, format, call.inputs[1], Matrix::scalar(Format::fp32, 0x1p-5));
  const auto add = [&](const std::string& part, const Matrix& values) {
    const std::string name = format_text("{} {} {}/{}", get_name(format), get_name(pattern), depth, part);
    file[name] = Tensor::from_matrix(name, {values.rows(), values.cols()}, values);
  };
  add("x", call.inputs[0]);
  add("weight", call.inputs[1]);
  for (const auto& [name, arithmetic] : {std::pair("eigen", Arithmetic{}),
                                         {"sequential", {Summation::sequential}},
                                         {"pairwise", {Summation::pairwise}},
                                         {"split-k", {Summation::split_k}},
                                         {"a100", on_tensor_cores(kA100Accumulator)},
                                         {"h100", on_tensor_cores(kH100Accumulator)}}) {
    add(format_text("conforming/{}", name), run_operator(*emulate_in_fp32(arithmetic), call));
  }
  for (const Fault& fault : list_operator_faults()) {
    if (fault.expected_verdict < Verdict::narrower || fault.arithmetic == Arithmetic{}) continue;
    if (fault.rewrite({build_formula(call), format}))
      add("faulty/" + fault.name, run_operator(*emulate_in_fp32(fault.arithmetic), call));
  }
}

}  // namespace
}  // namespace ulpgate

int main(int argc, char** argv) try {
  using namespace ulpgate;
  if (argc != 3) fail("usage: judge_cases SEED OUTPUT");
  Random random(std::stoull(argv[1]));
  Tensors file;
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const Pattern pattern : {Pattern::normal, Pattern::positive, Pattern::outliers}) {
      for (const Index depth : {1288, 3336, 5128, 17928})
        add_case(format, pattern, depth, random, file);  // each with a tail
    }
  }
  write_safetensors(argv[2], file);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
