#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace ulpgate {

// While it lives, MPFR has its default exponent range on this thread. The host may use the same library.
class DefaultMpfrRange {
 public:
  DefaultMpfrRange();
  DefaultMpfrRange(const DefaultMpfrRange&) = delete;
  DefaultMpfrRange& operator=(const DefaultMpfrRange&) = delete;
  ~DefaultMpfrRange();

 private:
  long saved_min_;
  long saved_max_;
};

// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing, whatever the
// caller had set. Every entry point that computes holds one; parallel_for holds one in each thread.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

#if defined(__x86_64__)
  // fesetenv also reloads the unused x87 state, which costs more than a small operator does.
  DefaultFloatEnvironment() {
    if (differs()) _mm_setcsr(kDefault);
  }
  ~DefaultFloatEnvironment() {
    if (differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;
  [[nodiscard]] bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }
  unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
  DefaultMpfrRange mpfr_range_;
};

}  // namespace ulpgate
