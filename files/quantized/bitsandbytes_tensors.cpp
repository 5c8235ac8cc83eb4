#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "files/quantized/bitsandbytes.h"
#include "files/quantized/decoders.h"
#include "files/strided.h"

// How bitsandbytes stores a matrix. It rounds each value to the nearest code.
namespace ulpgate {
namespace {

// For ties, and for the cast to fp16 that comes first; relative to a block's largest magnitude.
constexpr float kCastError = 0x1p-9F;
constexpr float kSmallestHalf = 0x1p-24F;

Index read_block_size(const Json& state, const char* key) {
  const Json size = state.value(key, Json());
  if (!size.is_number_integer() || size < 1 || size > 1 << 20)
    fail("its quant_state has the {} {}", key, format_excerpt(size));
  return size.get<Index>();
}

// The scale of each block, and a bound on its own quantization error.
struct BlockScales {
  std::function<std::vector<float>(Range blocks)> read;
  std::function<float(Index block)> bound_error;
  Tensor stored;
};

BlockScales take_block_scales(Tensors& tensors, const std::string& name, const Json& state,
                              Index block_count) {
  if (!state.contains("nested_offset")) {
    const Tensor plain = take_tensor(tensors, name + ".absmax", "F32", block_count);
    return {std::bind_front(read_floats, plain), [](Index) { return 0.0F; }, plain};
  }
  const Index group = read_block_size(state, "nested_blocksize");
  const Tensor outer = take_tensor(tensors, name + ".nested_absmax", "F32", ceil_div(block_count, group));
  const auto read = [codes = take_tensor(tensors, name + ".absmax", "U8", block_count),
                     map =
                         read_floats(take_tensor(tensors, name + ".nested_quant_map", "F32", 256), {0, 256}),
                     offset = state["nested_offset"].get<float>(), outer, group](Range blocks) {
    const Range groups{blocks.begin / group, ceil_div(blocks.end, group)};
    const Bytes bytes = codes.fetch({groups.begin * group, blocks.end});
    const std::string_view text = view_text(bytes);
    std::vector<float> scales =
        bitsandbytes::NestedScales{{{text.begin(), text.end()}, read_floats(outer, groups), map, group},
                                   offset}
            .decode();
    scales.erase(scales.begin(), scales.begin() + blocks.begin % group);
    return scales;
  };
  // The nested levels are at most 0.9/64 of their group's scale apart.
  const auto bound_error = [outer, group](Index block) {
    return 0.01F * std::abs(read_floats(outer, get_block(block / group, 1))[0]);
  };
  return {read, bound_error, outer};
}

}  // namespace

Tensor decode_bitsandbytes_int8(Tensors& tensors, const std::string& module) {
  const Tensor codes = take_tensor(tensors, module + ".weight", "I8");
  if (codes.shape.size() != 2) fail("is not a matrix");
  const Tensor scales = take_tensor(tensors, module + ".SCB", "F32", codes.shape[0]);
  if (tensors.contains(module + ".weight_format")) {
    const Index layout = take_tensor(tensors, module + ".weight_format", "U8", 1).read_integers()[0];
    if (layout != 0) fail("weight_format is {}; expected 0 (row-major)", layout);
  }
  const Index width = std::max<Index>(1, codes.shape[1]);
  const auto bound_errors = [width](Index, std::span<const float> source, std::span<float> limits) {
    for_each_block({0, std::ssize(source)}, width, [&](Range row) {
      const float largest = get_max_magnitude(source.subspan(row.begin, width));
      std::ranges::fill(limits.subspan(row.begin, width),
                        (1.0F / 254 + kCastError) * largest + kSmallestHalf);
    });
  };
  return make_decoded_tensor(
      codes, codes.shape,
      {"Int8",
       "bitsandbytes",
       width,
       width,
       bound_errors,
       Quantization::Objective::nearest,
       {scales},
       [scales] { return 2 * bound_magnitude(scales); }},
      [=](Range elements, std::span<float> values) {
        const Bytes bytes = codes.fetch(elements);
        for (Index i = 0;
             const float scale : read_floats(scales, {elements.begin / width, elements.end / width})) {
          for (const Index end = i + width; i < end; ++i)
            values[i] = bitsandbytes::decode_int8(static_cast<std::int8_t>(bytes.span[i]), scale);
        }
      });
}

Tensor decode_bitsandbytes_4_bits(Tensors& tensors, const std::string& name, const std::string& state_name) {
  const Tensor state_text = take_tensor(tensors, state_name, "U8");
  const Json state = parse_json(view_text(state_text.fetch({0, std::min<Index>(state_text.size(), 1 << 16)})),
                                "its quant_state");
  const auto shape = state.at("shape").get<Shape>();
  check_shape(shape, "its quant_state");
  const Index block_size = read_block_size(state, "blocksize");
  // bnb_4bit_quant_storage may label the packed bytes with any dtype.
  const Tensor codes = take_tensor(tensors, name);
  if (codes.bytes() != ceil_div(count_elements(shape), 2))
    fail("has {} bytes of codes for the shape {}", codes.bytes(), describe(shape));

  // The library's kernels choose the levels by quant_type, whatever quant_map has.
  const Json& type = state.at("quant_type");
  if (type != "nf4" && type != "fp4") fail("its quant_type is {}; expected nf4 or fp4", format_excerpt(type));
  const std::vector<float> standard = type == "nf4" ? bitsandbytes::nf4_map() : bitsandbytes::fp4_map();
  const std::vector<float> map = read_floats(take_tensor(tensors, name + ".quant_map", "F32", 16), {0, 16});
  if (!std::ranges::equal(map, standard, [](float a, float b) { return std::abs(a - b) < 1e-4F; }))
    fail("its quant_type is {}, but its quant_map has other levels", format_excerpt(type));
  const BlockScales scales =
      take_block_scales(tensors, name, state, ceil_div(count_elements(shape), block_size));

  const auto bound_errors = [=](Index first, std::span<const float> source, std::span<float> limits) {
    for_each_block({0, std::ssize(source)}, block_size, [&](Range block) {
      const float largest = get_max_magnitude(source.subspan(block.begin, block.size()));
      const float slack =
          kCastError * largest + kSmallestHalf + scales.bound_error((first + block.begin) / block_size);
      std::ranges::fill(limits.subspan(block.begin, block.size()), largest);
      for (const float level : standard) {
        for (Index i = block.begin; i < block.end; ++i)
          limits[i] = std::min(limits[i], std::abs(level * largest - source[i]));
      }
      for (Index i = block.begin; i < block.end; ++i) limits[i] += slack;
    });
  };
  const auto bound_values = [scales, block_count = ceil_div(count_elements(shape), block_size)] {
    return 2 * reduce_magnitudes(block_count, 1 << 16,
                                 [&](Range blocks) { return get_max_magnitude(scales.read(blocks)); });
  };
  const std::string label = format_text("{}{}", type == "nf4" ? "NF4" : "FP4",
                                        state.contains("nested_offset") ? " with nested scales" : "");
  return make_decoded_tensor(
      codes, shape,
      {label,
       "bitsandbytes",
       block_size,
       block_size,
       bound_errors,
       Quantization::Objective::nearest,
       {scales.stored},
       bound_values},
      [=](Range elements, std::span<float> values) {
        const Bytes bytes = codes.fetch({elements.begin / 2, ceil_div(elements.end, 2)});
        Index i = elements.begin;
        for (const float scale :
             scales.read({elements.begin / block_size, ceil_div(elements.end, block_size)})) {
          for (const Index end = std::min(elements.end, i + block_size); i < end; ++i) {
            const auto pair = static_cast<unsigned>(bytes.span[(i >> 1) - (elements.begin >> 1)]);
            values[i - elements.begin] = map[(i & 1) == 0 ? pair >> 4 : pair & 15] * scale;
          }
        }
      });
}

}  // namespace ulpgate
