#include "core/float_environment.h"

#include <mpfr.h>

namespace ulpgate {

DefaultMpfrRange::DefaultMpfrRange() : saved_min_(mpfr_get_emin()), saved_max_(mpfr_get_emax()) {
  if (saved_min_ != MPFR_EMIN_DEFAULT) mpfr_set_emin(MPFR_EMIN_DEFAULT);
  if (saved_max_ != MPFR_EMAX_DEFAULT) mpfr_set_emax(MPFR_EMAX_DEFAULT);
}

DefaultMpfrRange::~DefaultMpfrRange() {
  if (saved_min_ != MPFR_EMIN_DEFAULT) mpfr_set_emin(saved_min_);
  if (saved_max_ != MPFR_EMAX_DEFAULT) mpfr_set_emax(saved_max_);
}

}  // namespace ulpgate
