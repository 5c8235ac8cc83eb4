#pragma once

#include "kernels/cpu/engine.h"
#include "kernels/cpu/exact_sum.h"

namespace ulpgate::kernels {

// Single results of a linear map in one 16-bit format that a faster tier left undecided: in fp64, and then
// exactly. One object serves one task.
class LateTiers {
 public:
  LateTiers(Engine& engine, const Matrix& x, const Matrix& weight, const Matrix& y)
      : engine_(engine), x_(x), weight_(weight), y_(y), exact_dots_(engine.simd, x, weight) {}
  LateTiers(const LateTiers&) = delete;
  LateTiers& operator=(const LateTiers&) = delete;
  ~LateTiers();

  // Writes y[t, n]. `weight_row` may be a copy of row n that is nearer in the cache.
  void decide(Index t, Index n, const std::byte* weight_row = nullptr);

 private:
  Engine& engine_;
  const Matrix& x_;
  const Matrix& weight_;
  const Matrix& y_;
  ExactDots exact_dots_;
  Index fp64_count_ = 0;
  Index exact_count_ = 0;
};

}  // namespace ulpgate::kernels
