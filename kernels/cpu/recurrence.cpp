#include <cstring>

#include "core/parallel.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/exact_sum.h"
#include "kernels/rounding.h"

namespace ulpgate {

// The state's roundings are fp32's own. Only y needs a bound: its S exact products are added in fp64,
// so it is within S·2^-53·Σ|r|·max|read|.
Matrix Kernels::wkv(const Recurrence& in, Matrix& state) const {
  using kernels::Buffer;
  const kernels::Simd& simd = engine_->simd;
  const Index size = in.head_size;
  const Index stride = kernels::padded(size);
  const bool wants_output = !in.receptance.empty();
  Matrix y = wants_output ? Matrix(Format::fp32, in.key.rows(), in.key.cols()) : Matrix();
  const Matrix next_state(Format::fp32, in.key.cols(), size);
  engine_->count(Tier::wkv_fp64, y.size());

  parallel_for(in.key.cols() / size, choose_grain(size * size * in.key.rows(), 1 << 15), [&](Range heads) {
    const Buffer<float> key(size), value(size), decay(size), bonus(size), results(size);
    const Buffer<float> s(size * stride), read(size * stride);
    const Buffer<double> receptance(size), sums(size), largest(size), terms(size);
    const Buffer<std::int32_t> undecided(size);
    for (Index first = heads.begin * size; first < heads.end * size; first += size) {
      const auto load = [&](const Matrix& x, Index t, float* out) {
        simd.to_float(x.format(), x.at(t, first), size, out);
      };
      std::fill_n(&s[0], size * stride, 0.0F);
      for (Index i = 0; i < size && !state.empty(); ++i)
        std::memcpy(s + i * stride, state.at(first + i), size * sizeof(float));
      if (wants_output) load(in.bonus, 0, bonus);

      for (Index t = 0; t < in.key.rows(); ++t) {
        load(in.key, t, key);
        load(in.value, t, value);
        load(in.decay, t, decay);
        if (wants_output)
          simd.to_double(in.receptance.format(), in.receptance.at(t, first), size, receptance);
        simd.recurrence_step({size, key, value, decay, wants_output ? &bonus[0] : nullptr, receptance, s,
                              read, sums, largest});
        if (!wants_output) continue;

        const double scale =
            static_cast<double>(size + 4) * kernels::kUnit64 * simd.sum_of_magnitudes(receptance, size);
        const Index left =
            simd.try_round_interval(Format::fp32, {sums, largest, scale, size}, results, undecided);
        for (const std::int32_t j : undecided.first(left)) {
          for (Index i = 0; i < size; ++i) terms[i] = receptance[i] * read[i * stride + j];
          results[j] = static_cast<float>(kernels::exact_sum(simd, terms, size));
        }
        engine_->count(Tier::wkv_exact, left);
        std::memcpy(y.at(t, first), results, size * sizeof(float));
      }
      for (Index i = 0; i < size; ++i)
        std::memcpy(next_state.at(first + i), s + i * stride, size * sizeof(float));
    }
  });
  state = next_state;
  return y;
}

}  // namespace ulpgate
