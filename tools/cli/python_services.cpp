#include "tools/cli/python_services.h"

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "files/json.h"

namespace ulpgate::cli {
namespace {

const char* find_interpreter() { return std::getenv("ULPGATE_PYTHON"); }

// `request` is the arguments of tools/python/ulpgate/_hub.py.
Json call_service(std::initializer_list<std::string_view> request) {
  std::string command =
      quote_for_shell(find_interpreter()) + " -P -c 'from ulpgate._hub import serve; serve()'";
  for (const std::string_view word : request) command += " " + quote_for_shell(word);
  // NOLINTNEXTLINE(bugprone-command-processor): each word is quoted
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> pipe(popen(command.c_str(), "r"), pclose);
  const Json response = pipe ? Json::parse(pipe.get(), nullptr, false) : Json();
  if (!response.is_object()) fail("{}: gave no response", find_interpreter());
  if (response.contains("error")) fail("{}", response["error"].get<std::string>());
  return response.at("result");
}

}  // namespace

std::string locate_model(const std::string& path_or_id) {
  std::error_code error;
  if (path_or_id.empty() || find_interpreter() == nullptr || std::filesystem::exists(path_or_id, error))
    return path_or_id;
  return call_service({"locate", path_or_id});
}

std::vector<Index> tokenize_file(const std::string& model_path, const std::string& text_path) {
  if (find_interpreter() == nullptr)
    fail("--text needs the command that pip installs; give the ids with --tokens");
  return call_service({"tokenize", model_path, text_path});
}

}  // namespace ulpgate::cli
