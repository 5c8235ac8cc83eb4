#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"

namespace ulpgate {

template <typename... Args>
[[noreturn]] void fail(std::format_string<const Args&...> message, const Args&... args) {
  throw Error(format_text(message, args...));
}

// One broken rule of a checkpoint.
struct Problem {
  std::string rule;     // a stable name, such as "tensor-shape"
  std::string file;     // where it was found
  std::string subject;  // the tensor or field, if there is one
  std::string message;
};

// Readers add every problem that they find and carry on, so that one pass can report them all.
using Problems = std::vector<Problem>;

// An error as a problem, without the file and subject with which its message may start.
inline Problem to_problem(std::string rule, std::string file, std::string subject, const Error& error) {
  std::string message = error.what();
  for (const std::string& prefix : {file + ": ", subject + ": "}) {
    if (message.starts_with(prefix)) message.erase(0, prefix.size());
  }
  return {std::move(rule), std::move(file), std::move(subject), std::move(message)};
}

inline void fail_on_first(const Problems& problems) {
  if (problems.empty()) return;
  const Problem& first = problems.front();
  fail("{}: {}{}{}", first.file, first.subject, first.subject.empty() ? "" : ": ", first.message);
}

}  // namespace ulpgate
