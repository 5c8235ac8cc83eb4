#include "files/quantized/gguf_blocks.h"

#include <cmath>

namespace ulpgate {
namespace {

using Byte = std::uint8_t;

// Fields of `Bits` bits. A run of `Run` bytes has the next `Run` fields in its lowest bits, the `Run` after
// them in the bits above, and so on.
template <int Count, int Bits, int Run>
std::array<Byte, Count> unpack_fields(const Byte* bytes) {
  constexpr int kPlaneCount = 8 / Bits;
  std::array<Byte, Count> fields;
  Byte* field = fields.data();
  for (int run = 0; run < Count / (Run * kPlaneCount); ++run, bytes += Run) {
    for (int plane = 0; plane < kPlaneCount; ++plane, field += Run) {
      for (int i = 0; i < Run; ++i) field[i] = bytes[i] >> (plane * Bits) & ((1 << Bits) - 1);
    }
  }
  return fields;
}

template <int LowBits, std::size_t Count>
std::array<Byte, Count> join_fields(std::array<Byte, Count> low, const std::array<Byte, Count>& high) {
  for (std::size_t i = 0; i < Count; ++i) low[i] |= high[i] << LowBits;
  return low;
}

float read_half(const Byte* bytes) {
  return static_cast<float>(decode(Format::fp16, bytes[0] | bytes[1] << 8));
}

// scale·(code − zero)
template <int Count>
void apply_scale(const Byte* codes, float scale, int zero, float* values) {
  for (int i = 0; i < Count; ++i) values[i] = scale * static_cast<float>(codes[i] - zero);
}

// scale·code + offset
template <int Count>
void apply_affine(const Byte* codes, float scale, float offset, float* values) {
  for (int i = 0; i < Count; ++i) values[i] = scale * static_cast<float>(codes[i]) + offset;
}

// scale·levels[code], for 32 codes of 4 bits
void apply_levels(const Byte* bytes, float scale, const std::array<float, 16>& levels, float* values) {
  for (const Byte code : unpack_fields<32, 4, 16>(bytes)) *values++ = scale * levels[code];
}

std::array<Byte, 32> unpack_5_bits(const Byte* bytes) {
  return join_fields<4>(unpack_fields<32, 4, 16>(bytes + 4), unpack_fields<32, 1, 1>(bytes));
}

void decode_q4_0(const Byte* block, float* values) {
  apply_scale<32>(unpack_fields<32, 4, 16>(block + 2).data(), read_half(block), 8, values);
}

void decode_q4_1(const Byte* block, float* values) {
  apply_affine<32>(unpack_fields<32, 4, 16>(block + 4).data(), read_half(block), read_half(block + 2),
                   values);
}

void decode_q5_0(const Byte* block, float* values) {
  apply_scale<32>(unpack_5_bits(block + 2).data(), read_half(block), 16, values);
}

void decode_q5_1(const Byte* block, float* values) {
  apply_affine<32>(unpack_5_bits(block + 4).data(), read_half(block), read_half(block + 2), values);
}

void decode_q8_0(const Byte* block, float* values) {
  const float scale = read_half(block);
  for (int i = 0; i < 32; ++i) values[i] = scale * static_cast<float>(static_cast<std::int8_t>(block[2 + i]));
}

// In the K types, each run of a block has an integer scale, and some an integer offset, in units of an fp16.

void decode_q2_k(const Byte* block, float* values) {
  const auto codes = unpack_fields<256, 2, 32>(block + 16);
  const float scale_unit = read_half(block + 80);
  const float offset_unit = -read_half(block + 82);
  for (Index run = 0; run < 16; ++run) {
    apply_affine<16>(&codes[16 * run], scale_unit * static_cast<float>(block[run] & 15),
                     offset_unit * static_cast<float>(block[run] >> 4), values + 16 * run);
  }
}

void decode_q3_k(const Byte* block, float* values) {
  const auto codes = join_fields<2>(unpack_fields<256, 2, 32>(block + 32), unpack_fields<256, 1, 32>(block));
  const auto scales =
      join_fields<4>(unpack_fields<16, 4, 8>(block + 96), unpack_fields<16, 2, 4>(block + 104));
  const float unit = read_half(block + 108);
  for (Index run = 0; run < 16; ++run)
    apply_scale<16>(&codes[16 * run], unit * static_cast<float>(scales[run] - 32), 4, values + 16 * run);
}

// Eight scales and eight offsets of 6 bits fill 12 bytes. The first four of each have a byte; the others
// have a nibble of the last four bytes, and the top two bits of those bytes.
void apply_6_bit_scales(const Byte* block, const std::array<Byte, 256>& codes, float* values) {
  const float scale_unit = read_half(block);
  const float offset_unit = -read_half(block + 2);
  const Byte* packed = block + 4;
  for (Index run = 0; run < 8; ++run) {
    const auto get_field = [&](Index kind) {
      const int own = packed[4 * kind + run % 4];
      return static_cast<float>(run < 4 ? own & 63 : (own >> 6 << 4) | (packed[4 + run] >> (4 * kind) & 15));
    };
    apply_affine<32>(&codes[32 * run], scale_unit * get_field(0), offset_unit * get_field(1),
                     values + 32 * run);
  }
}

void decode_q4_k(const Byte* block, float* values) {
  apply_6_bit_scales(block, unpack_fields<256, 4, 32>(block + 16), values);
}

void decode_q5_k(const Byte* block, float* values) {
  apply_6_bit_scales(
      block, join_fields<4>(unpack_fields<256, 4, 32>(block + 48), unpack_fields<256, 1, 32>(block + 16)),
      values);
}

void decode_q6_k(const Byte* block, float* values) {
  const auto codes = join_fields<4>(unpack_fields<256, 4, 64>(block), unpack_fields<256, 2, 32>(block + 128));
  const float unit = read_half(block + 208);
  for (Index run = 0; run < 16; ++run) {
    apply_scale<16>(&codes[16 * run], unit * static_cast<float>(static_cast<std::int8_t>(block[192 + run])),
                    32, values + 16 * run);
  }
}

constexpr std::array<float, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                              1,    13,   25,  38,  53,  69,  89,  113};

void decode_iq4_nl(const Byte* block, float* values) {
  apply_levels(block + 2, read_half(block), kIq4Levels, values);
}

void decode_iq4_xs(const Byte* block, float* values) {
  const auto scales = join_fields<4>(unpack_fields<8, 4, 1>(block + 4), unpack_fields<8, 2, 1>(block + 2));
  const float unit = read_half(block);
  for (Index run = 0; run < 8; ++run)
    apply_levels(block + 8 + 16 * run, unit * static_cast<float>(scales[run] - 32), kIq4Levels,
                 values + 32 * run);
}

// Twice the values of E2M1, times half of an E8M0 scale.
void decode_mxfp4(const Byte* block, float* values) {
  constexpr std::array<float, 16> kLevels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  apply_levels(block + 1, static_cast<float>(power_of_two(block[0] - 128)), kLevels, values);
}

// With A the largest magnitude of a block, Q4_0 has a step of A/8 and clips the end opposite A by one step.
// Q4_1 spans at most 2A in 15 steps and Q8_0 in 254; both err by half a step. MXFP4 clips 8 to 6. An fp16
// scale or offset adds 2^-11 of what it multiplies. The K and IQ types search for their scales, so their
// limits are measured: docs/validating-a-checkpoint.md has the method.
constexpr float kScaleError = 0x1p-7F;  // also covers requantizing from Q8_0
constexpr auto kGgufTypes = std::to_array<GgufType>({
    {0, "F32", 1, 4},
    {1, "F16", 1, 2},
    {2, "Q4_0", 32, 18, decode_q4_0, {0, 2}, 32, 1.0F / 8, kScaleError, 0x1p-21F},
    {3, "Q4_1", 32, 20, decode_q4_1, {0, 4}, 32, 1.0F / 15, kScaleError, 0x1p-20F},
    {6, "Q5_0", 32, 22, decode_q5_0, {0, 2}, 32, 1.0F / 16, kScaleError, 0x1p-20F},
    {7, "Q5_1", 32, 24, decode_q5_1, {0, 4}, 32, 1.0F / 31, kScaleError, 0x1p-19F},
    {8, "Q8_0", 32, 34, decode_q8_0, {0, 2}, 32, 1.0F / 254, 0x3p-11F, 0x1p-17F},
    {9, "Q8_1", 32, 36},
    {10, "Q2_K", 256, 84, decode_q2_k, {80, 84}, 16, 0.7F, 0.15F, 0x1p-18F},
    {11, "Q3_K", 256, 110, decode_q3_k, {108, 110}, 16, 0.4F, 0.04F, 0x1p-17F},
    {12, "Q4_K", 256, 144, decode_q4_k, {0, 4}, 32, 0.15F, 0.03F, 0x1p-14F},
    {13, "Q5_K", 256, 176, decode_q5_k, {0, 4}, 32, 0.08F, 0.03F, 0x1p-13F},
    {14, "Q6_K", 256, 210, decode_q6_k, {208, 210}, 16, 0.05F, 0.01F, 0x1p-12F},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18, decode_iq4_nl, {0, 2}, 32, 0.2F, kScaleError, 0x1p-17F},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136, decode_iq4_xs, {0, 2}, 32, 0.2F, 0.04F, 0x1p-12F},
    {24, "I8", 1, 1},
    {25, "I16", 1, 2},
    {26, "I32", 1, 4},
    {27, "I64", 1, 8},
    {28, "F64", 1, 8},
    {29, "IQ1_M", 256, 56},
    {30, "BF16", 1, 2},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17, decode_mxfp4, {0, 1}, 32, 0.25F, kScaleError, 0x1p-126F},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
    {42, "Q2_0", 64, 18},
    {43, "F8_E4M3", 1, 1},
    {143, "PTQ1_0", 128, 28},
});

void bound_block_errors(const GgufType& type, std::span<const float> source, std::span<float> limits) {
  for_each_block({0, std::ssize(source)}, type.block_size, [&](Range block) {
    const float floor =
        type.block_error * get_max_magnitude(source.subspan(block.begin, block.size())) + type.absolute_error;
    for_each_block(block, type.run_length, [&](Range run) {
      std::ranges::fill(limits.subspan(run.begin, run.size()),
                        type.run_error * get_max_magnitude(source.subspan(run.begin, run.size())) + floor);
    });
  });
}

float bound_block_magnitudes(const GgufType& type, std::span<const std::byte> bytes) {
  constexpr float kMaxMultiplier = 4096;  // of an fp16 scale: 128·32 in Q6_K
  int largest = 0;
  for (const auto* block = reinterpret_cast<const Byte*>(bytes.data());
       block != reinterpret_cast<const Byte*>(bytes.data() + bytes.size()); block += type.block_bytes) {
    for (Index i = type.scale_bytes.begin; i < type.scale_bytes.end; i += 2)
      largest = std::max(largest,
                         type.scale_bytes.size() == 1 ? block[i] : (block[i] | block[i + 1] << 8) & 0x7fff);
  }
  return type.scale_bytes.size() == 1 ? 12 * static_cast<float>(power_of_two(largest - 128))
                                      : kMaxMultiplier * static_cast<float>(decode(Format::fp16, largest));
}

}  // namespace

const GgufType* find_gguf_type(std::uint32_t code) {
  const auto* type = std::ranges::find(kGgufTypes, code, &GgufType::code);
  return type == kGgufTypes.end() ? nullptr : type;
}

Tensor decode_gguf_blocks(Tensor blocks, const GgufType& type, bool is_calibrated) {
  if (type.block_size == 1) return blocks;
  Quantization quantization{std::string(type.name), "", std::max<Index>(1, blocks.shape.back()),
                            type.block_size};
  quantization.byte_count = blocks.size() / type.block_size * type.block_bytes;
  if (type.decode_block == nullptr) {
    blocks.quantization = std::make_shared<Quantization>(std::move(quantization));
    return blocks;
  }
  quantization.bound_errors = [&type](Index, std::span<const float> source, std::span<float> limits) {
    bound_block_errors(type, source, limits);
  };
  quantization.bound_magnitude = [&type, blocks] {
    return reduce_magnitudes(
        blocks.size() / type.block_size, (256 << 10) / type.block_bytes, [&](Range indices) {
          return bound_block_magnitudes(
              type, blocks.fetch({indices.begin * type.block_bytes, indices.end * type.block_bytes}).span);
        });
  };
  using enum Quantization::Objective;
  const bool searches_scales = type.name.ends_with("_K") || type.name.starts_with("IQ");
  const bool ignores_importance = type.name == "Q8_0" || type.name == "MXFP4";
  quantization.objective = is_calibrated && !ignores_importance ? calibrated
                           : searches_scales                    ? least_squares
                                                                : nearest;
  return make_decoded_tensor(
      blocks, blocks.shape, std::move(quantization),
      [&type, blocks](Range elements, std::span<float> values) {
        const Range indices{elements.begin / type.block_size, elements.end / type.block_size};
        const Bytes bytes = blocks.fetch({indices.begin * type.block_bytes, indices.end * type.block_bytes});
        for (Index i = 0; i < indices.size(); ++i) {
          type.decode_block(reinterpret_cast<const Byte*>(&bytes.span[i * type.block_bytes]),
                            &values[i * type.block_size]);
        }
      });
}

}  // namespace ulpgate
