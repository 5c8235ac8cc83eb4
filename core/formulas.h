#pragma once

#include <optional>

#include "core/expression.h"

// The formulas that both models and single operators use. Each has a matcher, by which faults find it.
namespace ulpgate {

// a · sigmoid((x + b) / c).
struct SigmoidSoftcap {
  double a;
  double b;
  double c;
  friend bool operator==(const SigmoidSoftcap&, const SigmoidSoftcap&) = default;
};

// Each step is rounded to fp32.
Expr softcap(const Expr& x, const SigmoidSoftcap& constants);

struct SoftcapMatch {
  Expr a;
  Expr gate;     // the sigmoid
  Expr shifted;  // x + b
  Expr b;
  Expr c;
  Expr x;
};
std::optional<SoftcapMatch> match_softcap(const Expr& expr);

// cap · tanh(x / cap), with each step rounded to the format of x.
Expr tanh_softcap(const Expr& x, double cap);

struct TanhSoftcapMatch {
  Expr x;
  double cap;
};
std::optional<TanhSoftcapMatch> match_tanh_softcap(const Expr& expr);

// position · frequency in fp32, from frequencies [D] to angles [T, D].
Expr rope_angles(const Expr& frequencies);
// The positions, or null.
Expr match_rope_angles(const Expr& expr);

// cos·x + sin·swap_pairs(x, distance), with each step rounded to the format of x [T, heads, D]. The tables
// are [T, D], and the sine carries the sign of each channel.
Expr rope(const Expr& x, const Expr& cosine, const Expr& signed_sine, Index distance);

struct RopeMatch {
  Expr x;
  Expr cosine;  // both [T, 1, D]
  Expr signed_sine;
  Index distance;
};
std::optional<RopeMatch> match_rope(const Expr& expr);

// max(x, 0)², rounded to the format of x.
Expr relu2(const Expr& x);

}  // namespace ulpgate
