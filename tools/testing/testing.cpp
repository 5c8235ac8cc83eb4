#include "tools/testing/testing.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "files/safetensors.h"
#include "files/tokens.h"

namespace ulpgate::testing {

namespace fs = std::filesystem;

fs::path get_fixture_path(const std::string& relative) {
  return fs::path(ULPGATE_GOLDEN_DIR) / "fixtures" / relative;
}

Fixture::Fixture(const std::string& name, const RunOptions& options)
    : directory(get_fixture_path(name)),
      checkpoint(open_checkpoint(directory)),
      model(load_model(checkpoint, options)),
      tokens(read_tokens(directory / "tokens.json", model.vocabulary_size)) {}

Tensors Fixture::read_trace(const std::string& name) const {
  return read_safetensors(directory / (name + ".safetensors"));
}

Checkpoint patch_config(Checkpoint checkpoint, const std::string& patch) {
  Json config = *checkpoint.config;
  config.merge_patch(Json::parse(patch));
  checkpoint.config = std::make_shared<Json>(std::move(config));
  return checkpoint;
}

void expect_rejections(const Checkpoint& valid,
                       const std::vector<std::pair<std::string, std::string>>& changes) {
  for (const auto& [field, value] : changes) {
    const Checkpoint invalid = patch_config(valid, format_text(R"({{"{}": {}}})", field, value));
    EXPECT_THAT(get_error_message([&] { load_model(invalid); }), HasSubstr(valid.config_file + ": " + field))
        << value;
  }
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name = (fs::temp_directory_path() / "ulpgate-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr) fail("{}: cannot be made", name);
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TemporaryDirectory::write(const std::string& name, std::string_view contents) const {
  fs::create_directories((path_ / name).parent_path());
  write_text_file(path_ / name, contents);
  return path_ / name;
}

std::string make_safetensors_bytes(const std::string& header, const std::string& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + data;
}

::testing::AssertionResult has_same_bits(const Matrix& expected, const Matrix& actual) {
  if (expected.format() != actual.format() || expected.rows() != actual.rows() ||
      expected.cols() != actual.cols()) {
    return ::testing::AssertionFailure() << "the formats or shapes differ";
  }
  for (Index r = 0; r < expected.rows(); ++r) {
    for (Index c = 0; c < expected.cols(); ++c) {
      if (is_same_value(expected.get(r, c), actual.get(r, c))) continue;
      return ::testing::AssertionFailure() << format_text(
                 "[{}, {}]: expected {}, got {}", r, c, describe_bits(expected.format(), expected.get(r, c)),
                 describe_bits(actual.format(), actual.get(r, c)));
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult has_same_stages(const Tensors& expected, const Tensors& actual) {
  if (expected.empty()) return ::testing::AssertionFailure() << "nothing to compare";
  for (const auto& [name, tensor] : expected) {
    if (!tensor.format()) continue;
    if (!actual.contains(name)) return ::testing::AssertionFailure() << name << " is missing";
    if (actual.at(name).shape != tensor.shape)
      return ::testing::AssertionFailure() << name << " has shape " << describe(actual.at(name).shape);
    if (auto same = has_same_bits(tensor.read(), actual.at(name).read()); !same)
      return same << " in " << name;
  }
  return ::testing::AssertionSuccess();
}

std::string get_error_message(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace ulpgate::testing
