#include <cstdlib>

#include "core/attention.h"
#include "core/error.h"
#include "core/text.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/linear_bf16.h"
#include "ulpgate/backends.h"

namespace ulpgate {
namespace {

constexpr std::array kPaths = {Path::avx512_bf16, Path::avx512, Path::avx2, Path::portable};

}  // namespace

const kernels::Simd* kernels::get_simd(Path path) {
  switch (path) {
    case Path::avx512_bf16: return kernels::has_bf16_dot() ? kernels::avx512_simd() : nullptr;
    case Path::avx512: return kernels::avx512_simd();
    case Path::avx2: return kernels::avx2_simd();
    case Path::portable: return kernels::portable_simd();
  }
  std::unreachable();
}

std::string_view get_name(Path path) {
  static constexpr std::array<std::string_view, kPaths.size()> kNames = {"avx512-bf16", "avx512", "avx2",
                                                                         "portable"};
  return kNames[static_cast<int>(path)];
}

std::vector<Path> list_available_paths() {
  static const std::vector<Path> available = [] {
    std::vector<Path> paths(kPaths.begin(), kPaths.end());
    std::erase_if(paths, [](Path path) { return kernels::get_simd(path) == nullptr; });
    if (const char* name = std::getenv("ULPGATE_MAX_PATH")) {
      const auto limit =
          std::ranges::find(kPaths, std::string_view(name), [](Path path) { return get_name(path); });
      if (limit == kPaths.end())
        fail("ULPGATE_MAX_PATH is \"{}\"; expected avx512-bf16, avx512, avx2 or portable", name);
      std::erase_if(paths, [&](Path path) { return path < *limit; });
    }
    return paths;
  }();
  return available;
}

Path parse_path(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Path path : list_available_paths()) {
    if (get_name(path) == name) return path;
    names.push_back(get_name(path));
  }
  fail("this CPU has no path {}; it has {}", name, join(names, ", "));
}

Kernels::Kernels(Path path)
    : path_(parse_path(ulpgate::get_name(path))),
      engine_(std::make_shared<kernels::Engine>(*kernels::get_simd(path))) {}

Index Kernels::get_entry_count(Tier tier) const { return engine_->get_entry_count(tier); }

Matrix Kernels::query_key(Format format, const Matrix& q, const Matrix& k, const Attention& attention) const {
  return query_key_by_linear(*this, format, q, k, attention);
}

Matrix Kernels::context(Format format, const Matrix& probs, const Matrix& v,
                        const Attention& attention) const {
  return context_by_linear(*this, format, probs, v, attention);
}

}  // namespace ulpgate
