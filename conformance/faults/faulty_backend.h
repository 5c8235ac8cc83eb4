#pragma once

#include <memory>

#include "conformance/faults/fault.h"

namespace ulpgate {

// A correct back end with one fault, wherever that applies. Its results differ from the correct ones only
// through the fault, so a check that fails on it has detected that fault.
class FaultyBackend final : public Backend {
 public:
  // Both must outlive it.
  FaultyBackend(const Backend& correct, const Fault& fault);

  [[nodiscard]] std::string get_name() const override { return correct_.get_name() + " with " + fault_.name; }
  [[nodiscard]] Expr compile(const FormulaSite& site) const override;
  ULPGATE_OVERRIDE_OPERATORS;

 private:
  using Call = std::function<Matrix(const Operators&)>;
  // The correct result, except for the elements that the faulty arithmetic changes in an emulation.
  [[nodiscard]] Matrix run(bool is_affected, const Call& call) const;
  [[nodiscard]] bool affects_rounding(Format format) const;
  [[nodiscard]] bool affects_products(Format format) const;

  const Backend& correct_;
  const Fault& fault_;
  std::unique_ptr<Operators> faulty_emulation_;
  std::unique_ptr<Operators> control_emulation_;
};

}  // namespace ulpgate
