#pragma once

#include <span>
#include <string>

#include "ulpgate/judge.h"

// The workflow commands of GitHub Actions. Elsewhere, neither function has an effect.
namespace ulpgate::cli {

// Writes to standard error, which the runner reads too, so that standard output stays one report.
void write_annotation(Outcome outcome, std::span<const std::string> lines);

// The text, in which the runner is kept from taking a user's words for a command.
std::string disable_workflow_commands(std::string text);

}  // namespace ulpgate::cli
