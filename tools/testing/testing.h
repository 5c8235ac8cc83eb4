#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "conformance/cases.h"
#include "files/checkpoint.h"
#include "ulpgate/matrix.h"

// Helpers for the tests of every directory.
namespace ulpgate::testing {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::filesystem::path get_fixture_path(const std::string& relative);

struct Fixture {
  explicit Fixture(const std::string& name, const RunOptions& options = {});
  // One of the case's traces, such as "contract".
  [[nodiscard]] Tensors read_trace(const std::string& name) const;
  [[nodiscard]] Case make_case(const RunOptions& options = {}) const {
    return {"fixture", checkpoint, options, tokens};
  }

  std::filesystem::path directory;
  Checkpoint checkpoint;
  Model model;
  std::vector<Index> tokens;
};

// A copy whose config has been merged with a JSON patch, in which null removes a field.
Checkpoint patch_config(Checkpoint checkpoint, const std::string& patch);

// Loading fails, naming the field, when any one field is given its value, which is JSON.
void expect_rejections(const Checkpoint& valid,
                       const std::vector<std::pair<std::string, std::string>>& changes);

// A directory that is removed with the object.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  // Returns the file's path.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::filesystem::path write(const std::string& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

// The bytes of a safetensors file with this header, however broken.
std::string make_safetensors_bytes(const std::string& header, const std::string& data);

inline Matrix make_row(Format format, const std::vector<double>& values) {
  return Matrix::of(format, values);
}

::testing::AssertionResult has_same_bits(const Matrix& expected, const Matrix& actual);
// Every floating-point tensor of `expected` is in `actual`, with its dtype, shape and bits.
::testing::AssertionResult has_same_stages(const Tensors& expected, const Tensors& actual);

// The message of the Error that `action` throws.
std::string get_error_message(const std::function<void()>& action);

}  // namespace ulpgate::testing
