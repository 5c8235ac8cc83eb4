#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "ulpgate/operators.h"

namespace ulpgate {

// The contract's bits in arbitrary precision, written to be read. It is slow.
class Reference final : public Backend {
 public:
  [[nodiscard]] std::string get_name() const override { return "reference"; }
  ULPGATE_OVERRIDE_OPERATORS;
};

// Every path gives the same bits.
enum class Path : std::uint8_t { avx512_bf16, avx512, avx2, portable };

std::string_view get_name(Path path);
// Those that this CPU can run, fastest first.
std::vector<Path> list_available_paths();
// Fails on a name that is unknown or that this CPU cannot run.
Path parse_path(std::string_view name);

// A kernel computes each result with a rigorous error bound. If both ends of that interval round
// alike, it is done; otherwise that result alone moves to the kernel's next tier.
enum class Tier : std::uint8_t {
  arithmetic_fp32,
  arithmetic_tie,
  function_table,
  function_fp64,
  function_mpfr,
  linear_packed,  // this and the next need Path::avx512_bf16, and bf16 throughout
  linear_compensated,
  linear_fp32,
  linear_integer,  // not on Path::portable
  linear_fp64,
  linear_exact,
  norm_fp32,
  norm_fp64,
  norm_exact,
  length_fp64,
  length_exact,
  softmax_fp32,
  softmax_fp64,
  softmax_mpfr,
  wkv_fp64,
  wkv_exact,
  loss_fp64,
  loss_mpfr,
};
inline constexpr int kTierCount = static_cast<int>(Tier::loss_mpfr) + 1;

namespace kernels {
class Engine;
}
namespace cuda {
class Engine;
}

// The contract's bits, fast. One object may serve many threads.
class Kernels final : public Backend {
 public:
  explicit Kernels(Path path = list_available_paths().front());

  [[nodiscard]] std::string get_name() const override { return std::string(ulpgate::get_name(path_)); }
  [[nodiscard]] Path path() const { return path_; }
  // How many results have entered a tier so far.
  [[nodiscard]] Index get_entry_count(Tier tier) const;

  ULPGATE_OVERRIDE_OPERATORS;
  [[nodiscard]] PackedGemv prepare_weight(Format format, const Matrix& weight) const override;

 private:
  [[nodiscard]] bool takes_bf16_dot(Format format, const Matrix& weight) const;

  Path path_;
  std::shared_ptr<kernels::Engine> engine_;
};

// The same bits on an NVIDIA GPU. One object may serve many threads.
class Cuda final : public Backend {
 public:
  // `stream` is a CUstream of that GPU's primary context, which outlives this object and its results; null is
  // the default stream. Throws Error if there is no such GPU, or the driver or NVRTC is missing.
  explicit Cuda(int device_index = 0, void* stream = nullptr);

  [[nodiscard]] std::string get_name() const override { return "cuda"; }
  [[nodiscard]] const Device* get_device() const override;
  // Such as "NVIDIA H100".
  [[nodiscard]] std::string get_device_name() const;
  // How many results the device has left undecided so far, and the CPU has computed.
  [[nodiscard]] Index get_cpu_result_count() const;
  // Waits until the stream has finished its work.
  void synchronize() const;

  ULPGATE_OVERRIDE_OPERATORS;

 private:
  std::shared_ptr<cuda::Engine> engine_;
};

// The back end of a name that `--path` takes: a CPU path or "cuda". With no name, the fastest CPU path.
std::shared_ptr<const Backend> make_backend(std::string_view name = "");

}  // namespace ulpgate
