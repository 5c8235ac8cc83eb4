#include "kernels/cpu/bf16_packed.h"

#if defined(__x86_64__)

#include <atomic>

#include "core/parallel.h"
#include "kernels/cpu/bf16_vectors.h"

namespace ulpgate::kernels::bf16 {
namespace {

constexpr Index kGroupRows = PackedWeight::kGroupRows;
constexpr Index kBlockElements = 4 * kVectorElements;
constexpr int kCodes = 7;
constexpr Index kElementsPerOutlier = 32;  // with more outliers, their list costs what packing saves
constexpr Index kPrefetchedBytes = 8192;

// A group's record is this header, and then each row's blocks.
struct alignas(64) Header {
  std::array<float, kGroupRows> norms;
  std::array<std::uint8_t, kGroupRows> floors;  // code c > 0 stands for the high byte floor + c
};

// Bytes are in the order in which interleaving them gives back the elements in theirs.
struct Block {
  __m512i codes;  // the first 64 elements' in the low nibbles
  __m512i low_bytes[2];
};

ULPGATE_AVX512_INLINE __m512i get_magnitudes(__m512i elements) {
  return elements & _mm512_set1_epi16(0x7fff);
}

ULPGATE_AVX512_INLINE int get_floor(const Element* row, Index depth) {
  __m512i largest = _mm512_setzero_si512();
  for (Index k = 0; k < depth; k += kVectorElements)
    largest = _mm512_max_epu16(largest, get_magnitudes(load_first(row + k, depth - k)));
  const auto top = _mm512_reduce_max_epu32(_mm512_max_epu16(largest, _mm512_slli_epi32(largest, 16)));
  return std::max(static_cast<int>(top >> 24), kCodes) - kCodes;
}

ULPGATE_AVX512_INLINE __m512i high_bytes_by_code(int floor) {
  const __m512i offsets = _mm512_broadcast_i32x4(
      _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 0, -127, -126, -125, -124, -123, -122, -121));
  return _mm512_maskz_add_epi8(0xfefefefefefefefe, offsets, _mm512_set1_epi8(static_cast<char>(floor)));
}

// The elements of one quarter of a block.
ULPGATE_AVX512_INLINE __m512i to_raw_tensor(const Block& block, __m512i high_bytes, Index quarter) {
  const __m512i codes =
      (quarter < 2 ? block.codes : _mm512_srli_epi16(block.codes, 4)) & _mm512_set1_epi8(15);
  const __m512i high = _mm512_shuffle_epi8(high_bytes, codes);
  const __m512i low = block.low_bytes[quarter / 2];
  return quarter % 2 == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high);
}

// Each pair of products is rounded once, and then twice in the tree.
constexpr float kRoundings = 3;

ULPGATE_AVX512_INLINE __m512 block_dot(const Block& block, __m512i high_bytes, const Element* x) {
  __m512 pairs[4];
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i)
    pairs[i] = dot(_mm512_setzero_ps(), to_raw_tensor(block, high_bytes, i), load(x + i * kVectorElements));
  return (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]);
}

}  // namespace

PackedWeight::PackedWeight(Index rows, Index depth)
    : rows_(rows),
      depth_(depth),
      records_(Matrix::opaque(
          1, ceil_div(rows, kGroupRows),
          Index{sizeof(Header)} + kGroupRows * ceil_div(depth, kBlockElements) * Index{sizeof(Block)})),
      outliers_(groups()) {}

std::optional<PackedWeight> PackedWeight::of(const Matrix& weight) {
  PackedWeight packed(weight.rows(), weight.cols());
  std::atomic<bool> is_smaller = packed.group_bytes() < kGroupRows * weight.cols() * weight.element_bytes();
  parallel_for(packed.groups(), choose_grain(packed.group_bytes(), 1 << 20), [&](Range groups) {
    for (Index group = groups.begin; group < groups.end && is_smaller; ++group) {
      if (!packed.pack_group(group, weight)) is_smaller = false;
    }
  });
  return is_smaller ? std::optional(std::move(packed)) : std::nullopt;
}

ULPGATE_AVX512 bool PackedWeight::pack_group(Index group, const Matrix& weight) {
  const Range rows = get_rows(group);
  Header& header = *records_.at<Header>(group) = {};
  auto* block = records_.at<Block>(group, sizeof(Header));
  for (Index r = 0; r < rows.size(); ++r) {
    const Element* row = weight.at<Element>(rows.begin + r);
    const int floor = get_floor(row, depth_);
    header.norms[r] = compute_norms(row, depth_).plain;
    header.floors[r] = static_cast<std::uint8_t>(floor);
    for (Index k = 0; k < depth_; k += kBlockElements, ++block) {
      __m512i codes[4];
      __m512i low_bytes[4];
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        const Index first = k + i * kVectorElements;
        const __m512i elements = load_first(row + first, depth_ - first);
        const __m512i magnitudes = get_magnitudes(elements);
        const __m512i code =
            _mm512_subs_epu16(_mm512_srli_epi16(magnitudes, 8), _mm512_set1_epi16(static_cast<short>(floor)));
        const __mmask32 has_code = _mm512_test_epi16_mask(code, code);
        codes[i] = code | (_mm512_srli_epi16(elements, 12) & _mm512_set1_epi16(8));
        low_bytes[i] = _mm512_maskz_mov_epi16(has_code, elements & _mm512_set1_epi16(255));
        for (unsigned left = _mm512_mask_test_epi16_mask(~has_code, magnitudes, magnitudes); left != 0;
             left &= left - 1) {
          const Index col = first + std::countr_zero(left);
          outliers_[group].push_back(
              {static_cast<std::uint16_t>(col), static_cast<std::uint16_t>(r), row[col]});
        }
      }
      *block = {
          _mm512_packus_epi16(codes[0], codes[1]) |
              _mm512_slli_epi16(_mm512_packus_epi16(codes[2], codes[3]), 4),
          {_mm512_packus_epi16(low_bytes[0], low_bytes[1]), _mm512_packus_epi16(low_bytes[2], low_bytes[3])}};
    }
  }
  return std::ssize(outliers_[group]) * kElementsPerOutlier <= rows.size() * depth_;
}

std::vector<Element> PackedWeight::padded_token(const Element* x) const {
  std::vector<Element> elements(ceil_div(depth_, kBlockElements) * kBlockElements);
  std::copy_n(x, depth_, elements.begin());
  return elements;
}

// Blocks and outliers are added in fp64, whose roundings the norms' margin covers. The radius has |sum|
// twice: for narrowing the sum to fp32, and for the ends.
ULPGATE_AVX512 std::uint32_t PackedWeight::multiply(Index group, const Element* padded_x, float x_norm,
                                                    Element* y) const {
  const Range rows = get_rows(group);
  const Header& header = *records_.at<Header>(group);
  const auto* block = records_.at<Block>(group, sizeof(Header));
  const std::span outliers(outliers_[group]);
  __builtin_prefetch(outliers.data());
  alignas(64) std::array<double, kGroupRows> sums{};
  for (Index r = 0; r < rows.size(); ++r) {
    const __m512i high_bytes = high_bytes_by_code(header.floors[r]);
    __m512d total = _mm512_setzero_pd();
    for (Index k = 0; k < depth_; k += kBlockElements, ++block) {
#pragma GCC unroll 3
      for (std::size_t line = 0; line < sizeof(Block); line += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(block) + kPrefetchedBytes + line, 0, 0);
      total = add_widened(total, block_dot(*block, high_bytes, padded_x + k));
    }
    sums[r] = _mm512_reduce_add_pd(total);
  }
  for (const Outlier& outlier : outliers)
    sums[outlier.row] += decode(Format::bf16, padded_x[outlier.col]) * decode(Format::bf16, outlier.element);

  __m512 low[2];
  __m512 high[2];
  for (Index v = 0; v < 2; ++v) {
    const __m512 sum =
        _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_load_pd(&sums[16 * v]))),
                           _mm512_cvtpd_ps(_mm512_load_pd(&sums[16 * v + 8])), 1);
    const __m512 radius = _mm512_fmadd_ps(_mm512_load_ps(&header.norms[16 * v]),
                                          _mm512_set1_ps(kRoundings * x_norm), _mm512_abs_ps(sum + sum));
    low[v] = _mm512_fnmadd_ps(radius, _mm512_set1_ps(kUnit), sum);
    high[v] = _mm512_fmadd_ps(radius, _mm512_set1_ps(kUnit), sum);
  }
  const RoundingResult decided = try_round_interval(low, high);
  const __mmask32 present = _bzhi_u32(~0U, static_cast<unsigned>(rows.size()));
  _mm512_mask_storeu_epi16(y + rows.begin, present, decided.elements);
  return decided.undecided & present;
}

ULPGATE_AVX512 void PackedWeight::unpack(Index row, Element* elements) const {
  const Index group = row / kGroupRows;
  const Index r = row % kGroupRows;
  const Index blocks = ceil_div(depth_, kBlockElements);
  const Header& header = *records_.at<Header>(group);
  const Block* own = records_.at<Block>(group, sizeof(Header)) + r * blocks;
  const __m512i high_bytes = high_bytes_by_code(header.floors[r]);
  for (Index b = 0; b < blocks; ++b) {
#pragma GCC unroll 4
    for (Index i = 0; i < 4; ++i)
      _mm512_storeu_si512(elements + b * kBlockElements + i * kVectorElements,
                          to_raw_tensor(own[b], high_bytes, i));
  }
  for (const Outlier& outlier : outliers_[group]) {
    if (outlier.row == r) elements[outlier.col] = outlier.element;
  }
}

}  // namespace ulpgate::kernels::bf16

#endif
