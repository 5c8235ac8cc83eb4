#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "files/quantized/decoders.h"
#include "files/quantized/minifloat.h"
#include "files/strided.h"

// The formats in which a weight is (level − zero)·scale + offset, with those three shared by a block.
namespace ulpgate {
namespace {

struct ScaledMatrix {
  Tensor levels;  // axes before the last two are a batch
  Tensor scales;  // the same axes, counted in blocks
  Index block_rows = 1;
  Index block_cols = 1;
  std::optional<Tensor> zeros = {};
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> groups = {};  // each column's block, if columns were reordered
  const Minifloat* minifloat = nullptr;
  int bits = 0;  // of an integer code

  [[nodiscard]] Index get_width() const { return levels.shape.back(); }

  // Calls visit(index in `elements`, zero, scale, offset) for each element of some whole rows.
  template <typename Visit>
  void for_each_element(Range elements, const Visit& visit) const {
    const Index width = get_width();
    const Index height = levels.shape.end()[-2];
    const Index group_count = scales.shape.back();
    const auto get_scale_row = [&](Index row) {
      return row / height * scales.shape.end()[-2] + row % height / block_rows;
    };
    const Range rows{elements.begin / width, elements.end / width};
    const Range needed{get_scale_row(rows.begin) * group_count,
                       (get_scale_row(rows.end - 1) + 1) * group_count};
    const auto read = [&](const std::optional<Tensor>& tensor) {
      return tensor ? read_floats(*tensor, needed) : std::vector<float>(needed.size());
    };
    const std::vector<float> zero = read(zeros);
    const std::vector<float> scale = read(scales);
    const std::vector<float> offset = read(offsets);
    const std::vector<Index> group_of_col = groups ? groups->read_integers() : std::vector<Index>();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index first = get_scale_row(row) * group_count - needed.begin;
      for_each_block({0, width}, groups ? 1 : block_cols, [&](Range cols) {
        const Index k = first + (groups ? group_of_col[cols.begin] : cols.begin / block_cols);
        for (Index col = cols.begin; col < cols.end; ++col)
          visit((row - rows.begin) * width + col, zero[k], scale[k], offset[k]);
      });
    }
  }

  [[nodiscard]] float bound_values() const {
    const float level = minifloat != nullptr ? bound_magnitude(levels) : static_cast<float>(1 << bits);
    return (level + (zeros ? bound_magnitude(*zeros) : 0)) * bound_magnitude(scales) +
           (offsets ? bound_magnitude(*offsets) : 0);
  }

  void bound_errors(Index first, std::span<const float> source, std::span<float> limits) const {
    // Quantizers often divide by the scale in bf16, and store it so.
    constexpr float kArithmeticError = 0x1p-7F;
    const Range elements{first, first + std::ssize(source)};
    if (minifloat != nullptr) {
      return for_each_element(elements, [&](Index i, float, float scale, float) {
        limits[i] = std::abs(scale) * minifloat->bound_rounding_error(scale == 0 ? 0 : source[i] / scale) +
                    kArithmeticError * std::abs(source[i]);
      });
    }
    // Rounding to nearest errs by 0.29 of a step in the root mean square, and a wrong zero by a whole step.
    // Clipping makes the stored step smaller than that which spans the source's values.
    constexpr float kStepFraction = 0.75F;
    const auto step_count = static_cast<float>((1 << bits) - 1);
    for_each_element(elements, [&](Index i, float, float scale, float) { limits[i] = std::abs(scale); });
    for_each_block({0, elements.size()}, get_width(), [&](Range row) {
      for_each_block(row, block_cols, [&](Range block) {
        const auto [low, high] = std::ranges::minmax(source.subspan(block.begin, block.size()));
        for (Index i = block.begin; i < block.end; ++i) {
          limits[i] = kStepFraction * std::max(limits[i], (high - low) / step_count) +
                      kArithmeticError / 2 * std::abs(source[i]);
        }
      });
    });
  }
};

Tensor decode_matrix(const ScaledMatrix& matrix, std::string name, std::string method,
                     std::vector<Tensor> parameters) {
  const auto shared = std::make_shared<const ScaledMatrix>(matrix);
  const bool is_fp8 = matrix.minifloat != nullptr && matrix.minifloat != &kE2m1;
  Quantization quantization{std::move(name),
                            std::move(method),
                            matrix.get_width(),
                            matrix.block_cols,
                            std::bind_front(&ScaledMatrix::bound_errors, shared),
                            is_fp8 ? Quantization::Objective::nearest : Quantization::Objective::calibrated,
                            std::move(parameters),
                            std::bind_front(&ScaledMatrix::bound_values, shared)};
  return make_decoded_tensor(matrix.levels, matrix.levels.shape, std::move(quantization),
                             [shared](Range elements, std::span<float> values) {
                               const std::vector<float> levels = read_floats(shared->levels, elements);
                               // Subtracting +0 keeps the sign of a zero; adding it would not.
                               shared->for_each_element(
                                   elements, [&](Index i, float zero, float scale, float offset) {
                                     values[i] = (levels[i] - zero) * scale - (0 - offset);
                                   });
                             });
}

void require_matrix(const Tensor& tensor) {
  if (tensor.shape.size() != 2 || tensor.size() == 0)
    fail("{} has shape {}; expected a matrix", tensor.name, describe(tensor.shape));
}

// Integers in a little-endian stream of 32-bit words that runs along one axis of the stored matrix.
struct Packing {
  int bits;
  int axis;
  bool is_transposed = false;
  bool is_interleaved = false;  // a word has fields 0, 2, 4, 6, 1, 3, 5, 7
  unsigned increment = 0;       // added modulo 2^bits
  int bias = 0;                 // then subtracted
};

Tensor unpack_integers(const Tensor& words, const Shape& shape, const Packing& packing) {
  Shape expected = packing.is_transposed ? Shape{shape[1], shape[0]} : shape;
  expected[packing.axis] = ceil_div(expected[packing.axis] * packing.bits, 32);
  if ((words.dtype != "I32" && words.dtype != "U32") || words.shape != expected) {
    fail("{} is {} {}; expected I32 {} for {} values of {} bits", words.name, words.dtype,
         describe(words.shape), describe(expected), describe(shape), packing.bits);
  }
  const Quantization quantization{.name = "", .row_length = shape[1], .bound_magnitude = [=] {
                                    return static_cast<float>(1 << packing.bits);
                                  }};
  return make_decoded_tensor(words, shape, quantization, [=](Range elements, std::span<float> values) {
    const Bytes bytes = words.fetch({0, words.bytes()});
    const auto read_word = [&](Index index) {
      std::uint32_t word = 0;
      std::memcpy(&word, &bytes.span[4 * index], sizeof word);
      return std::uint64_t{word};
    };
    const Index field_stride = packing.axis == 0 ? expected[1] : 1;
    const Index stream_stride = packing.axis == 0 ? 1 : expected[1];
    const bool packs_rows = (packing.axis == 0) != packing.is_transposed;
    float* value = values.data();
    for (Index row = elements.begin / shape[1]; row < elements.end / shape[1]; ++row) {
      for (Index col = 0; col < shape[1]; ++col) {
        Index field = packs_rows ? row : col;
        if (packing.is_interleaved) field = (field & ~7) | (field & 1) << 2 | (field & 7) >> 1;
        const Index bit = field * packing.bits;
        const Index index = (packs_rows ? col : row) * stream_stride + (bit >> 5) * field_stride;
        std::uint64_t window = read_word(index);
        if ((bit & 31) + packing.bits > 32) window |= read_word(index + field_stride) << 32;
        const auto code =
            static_cast<int>(((window >> (bit & 31)) + packing.increment) & ((1U << packing.bits) - 1));
        *value++ = static_cast<float>(code - packing.bias);
      }
    }
  });
}

Tensor decode_signed_bytes(const Tensor& codes) {
  return make_decoded_tensor(codes, codes.shape, {}, [codes](Range elements, std::span<float> values) {
    std::ranges::transform(codes.fetch(elements).span, values.begin(),
                           [](std::byte code) { return static_cast<float>(static_cast<std::int8_t>(code)); });
  });
}

// Scales in U8 are E8M0.
Tensor take_scales(Tensors& tensors, const std::string& name) {
  Tensor scales = take_tensor(tensors, name);
  if (const Minifloat* type = find_fp8_type(scales.dtype == "U8" ? "F8_E8M0" : scales.dtype))
    return decode_minifloats(scales, *type);
  if (!scales.format()) fail("{} has dtype {}; expected floating-point numbers", name, scales.dtype);
  return scales;
}

// 0 unless the setting is a positive integer.
Index read_setting(const Json& settings, const char* pointer) {
  const Json value = settings.is_object() ? settings.value(Json::json_pointer(pointer), Json()) : Json();
  return value.is_number_integer() && value > 0 && value <= 1 << 30 ? value.get<Index>() : 0;
}

// The length of each of `count` blocks, of which the last may be short: that stated, or else a power of two.
Index infer_block_length(Index extent, Index count, Index stated, const Tensor& scales) {
  const auto even = static_cast<std::uint64_t>(ceil_div(extent, std::max<Index>(1, count)));
  for (const Index length : {stated, static_cast<Index>(std::bit_ceil(even)), static_cast<Index>(even)}) {
    if (length > 0 && ceil_div(extent, length) == count) return length;
    if (stated > 0)
      fail("{} has {} scales for {} values, but the config states blocks of {}", scales.name, count, extent,
           stated);
  }
  fail("{} has {} scales for {} values", scales.name, count, extent);
}

std::optional<Tensor> take_groups(Tensors& tensors, const std::string& name, const ScaledMatrix& matrix) {
  if (!tensors.contains(name)) return std::nullopt;
  Tensor groups = take_tensor(tensors, name, "", matrix.get_width());
  bool is_ordered = true;
  for (Index col = 0; const Index group : groups.read_integers()) {
    if (group < 0 || group >= matrix.scales.shape.back())
      fail("{} has the index {}; expected 0 to {}", name, group, matrix.scales.shape.back() - 1);
    is_ordered = is_ordered && group == col++ / matrix.block_cols;
  }
  return is_ordered ? std::nullopt : std::optional(std::move(groups));
}

Tensor mark_undecodable(Tensor codes, std::string name, std::string method, std::vector<Tensor> parameters) {
  codes.quantization = std::make_shared<Quantization>(Quantization{
      .name = std::move(name), .method = std::move(method), .parameters = std::move(parameters)});
  return codes;
}

// Each scale times, or divided by, one more for the whole tensor.
Tensor apply_global_scale(const Tensor& scales, const Tensor& global, bool is_divisor) {
  if (global.size() != 1) fail("{} has shape {}; expected one value", global.name, describe(global.shape));
  return make_decoded_tensor(scales, scales.shape, {}, [=](Range elements, std::span<float> values) {
    const float factor = read_floats(global, {0, 1})[0];
    std::ranges::transform(read_floats(scales, elements), values.begin(),
                           [&](float scale) { return is_divisor ? scale / factor : scale * factor; });
  });
}

// Fills in the levels and their kind, and returns the name of the format.
std::string read_levels(Tensors& tensors, const std::string& name, const Tensor& codes,
                        ScaledMatrix& matrix) {
  matrix.minifloat = codes.dtype == "U8" ? &kE2m1 : find_fp8_type(codes.dtype);
  if (matrix.minifloat != nullptr) {
    matrix.levels = decode_minifloats(codes, *matrix.minifloat);
    return format_text("{} with scales", matrix.minifloat->dtype);
  }
  if (codes.dtype == "I8") {
    matrix.bits = 8;
    matrix.levels = decode_signed_bytes(codes);
  } else {
    require_matrix(codes);
    const Shape shape = take_tensor(tensors, name + "_shape", "", 2).read_integers();
    check_shape(shape, name + "_shape");
    matrix.bits =
        static_cast<int>(std::clamp<Index>(32 * codes.shape[1] / std::max<Index>(1, shape[1]), 1, 8));
    matrix.levels =
        unpack_integers(codes, shape, {.bits = matrix.bits, .axis = 1, .bias = 1 << (matrix.bits - 1)});
  }
  return format_text("Int{} with scales", matrix.bits);
}

}  // namespace

Tensor decode_gptq_or_awq(Tensors& tensors, const std::string& module, const Json& settings) {
  const Tensor codes = take_tensor(tensors, module + ".qweight");
  const Tensor scales = take_scales(tensors, module + ".scales");
  const auto get_text = [&](const char* key) {
    const Json value = settings.is_object() ? settings.value(key, Json()) : Json();
    std::string text = value.is_string() ? value.get<std::string>() : "";
    std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
    return text;
  };
  const std::string layout =
      get_text("checkpoint_format").empty() ? get_text("format") : get_text("checkpoint_format");
  const bool is_other_awq = get_text("version").starts_with("gemv") || get_text("version") == "marlin";
  if (is_other_awq || (!layout.empty() && !layout.starts_with("gptq") && layout != "gemm")) {
    for (const char* part : {".qzeros", ".g_idx"}) tensors.erase(module + part);
    return mark_undecodable(codes, "the layout " + (is_other_awq ? get_text("version") : layout), "",
                            {scales});
  }

  const Tensor zeros = take_tensor(tensors, module + ".qzeros");
  for (const Tensor* tensor : {&codes, &scales, &zeros}) require_matrix(*tensor);
  const Index group_count = scales.shape[0];
  const Index output_count = scales.shape[1];
  const bool is_gptq = codes.shape[1] == output_count;
  const auto bits = static_cast<int>(std::clamp<Index>(32 * zeros.shape[1] / output_count, 1, 8));
  const Index input_count = is_gptq ? codes.shape[0] * 32 / bits : codes.shape[0];
  if (!is_gptq && (bits != 4 || output_count % 8 != 0))
    fail("qweight {}, qzeros {} and scales {} fit neither GPTQ nor AWQ", describe(codes.shape),
         describe(zeros.shape), describe(scales.shape));
  // Models of mixed precision override these for some modules.
  const bool is_uniform = !settings.contains("dynamic") && !settings.contains("extra_config");
  if (const Index stated = read_setting(settings, "/bits"); is_uniform && stated > 0 && stated != bits)
    fail("has codes of {} bits, but the config states {}", bits, stated);

  const Shape scale_shape{output_count, group_count};
  ScaledMatrix matrix{
      .levels = unpack_integers(codes, {output_count, input_count}, {bits, is_gptq ? 0 : 1, true, !is_gptq}),
      .scales = make_strided_view(scales, scales.name, scales.dtype, scale_shape, {1, output_count}, 0),
      .block_cols = infer_block_length(input_count, group_count,
                                       is_uniform ? read_setting(settings, "/group_size") : 0, scales),
      // GPTQ's first format stores each zero less one.
      .zeros = unpack_integers(zeros, scale_shape, {bits, 1, true, !is_gptq, is_gptq && layout != "gptq_v2"}),
      .bits = bits};
  matrix.groups = take_groups(tensors, module + ".g_idx", matrix);
  return decode_matrix(matrix, format_text("{} Int{}", is_gptq ? "GPTQ" : "AWQ", bits),
                       is_gptq ? "gptq" : "awq", {scales});
}

Tensor decode_mlx(Tensors& tensors, const std::string& module, const Json& settings) {
  const Tensor codes = take_tensor(tensors, module + ".weight", "U32");
  const Tensor scales = take_scales(tensors, module + ".scales");
  // The shapes alone give only the product of the two.
  const Json local = settings.is_object() && settings.contains(module) ? settings[module] : settings;
  const auto bits = static_cast<int>(read_setting(local, "/bits"));
  const Index group_size = read_setting(local, "/group_size");
  if (!tensors.contains(module + ".biases")) return mark_undecodable(codes, "MLX quantization", "", {scales});
  const Tensor offsets = take_scales(tensors, module + ".biases");
  if (bits == 0 || bits > 8 || group_size == 0 || codes.shape.size() != 2)
    return mark_undecodable(codes, "MLX quantization", "", {scales, offsets});

  require_matrix(codes);
  const Shape shape{codes.shape[0], codes.shape[1] * 32 / bits};
  for (const Tensor* tensor : {&scales, &offsets}) {
    if (const Shape expected{shape[0], ceil_div(shape[1], group_size)}; tensor->shape != expected)
      fail("{} has shape {}; expected {}", tensor->name, describe(tensor->shape), describe(expected));
  }
  return decode_matrix({.levels = unpack_integers(codes, shape, {bits, 1}),
                        .scales = scales,
                        .block_cols = group_size,
                        .offsets = offsets,
                        .bits = bits},
                       format_text("MLX Int{}", bits), "mlx", {scales, offsets});
}

Tensor decode_scaled(Tensors& tensors, const std::string& name, const std::string& scale_name,
                     const Json& settings) {
  const Tensor codes = take_tensor(tensors, tensors.contains(name) ? name : name + "_packed");
  if (codes.shape.size() < 2 || codes.size() == 0) require_matrix(codes);
  ScaledMatrix matrix{.levels = {}, .scales = take_scales(tensors, scale_name)};
  std::vector<Tensor> parameters = {matrix.scales};
  const std::string format = read_levels(tensors, name, codes, matrix);

  // A scale for the tensor, or for each row, may have fewer axes than the matrix.
  const Shape& shape = matrix.levels.shape;
  Shape& counts = matrix.scales.shape;
  const bool is_by_block = counts.size() == shape.size() && settings.contains("weight_block_size");
  if (matrix.scales.size() == 1) counts.clear();
  counts.resize(std::max(counts.size(), shape.size()), 1);
  if (counts.size() != shape.size() || !std::equal(shape.begin(), shape.end() - 2, counts.begin()))
    return mark_undecodable(make_strided_view(codes, codes.name, "U8", {codes.bytes()}, {1}, 0), format, "",
                            parameters);
  matrix.block_rows =
      infer_block_length(shape.end()[-2], counts.end()[-2],
                         is_by_block ? read_setting(settings, "/weight_block_size/0") : 0, matrix.scales);
  matrix.block_cols =
      infer_block_length(shape.back(), counts.back(),
                         is_by_block ? read_setting(settings, "/weight_block_size/1") : 0, matrix.scales);

  for (const auto& [suffix, is_divisor] : {std::pair("_scale_2", false), {"_global_scale", true}}) {
    if (!tensors.contains(name + suffix)) continue;
    parameters.push_back(take_scales(tensors, name + suffix));
    matrix.scales = apply_global_scale(matrix.scales, parameters.back(), is_divisor);
  }
  if (const std::string zero_name = name + "_zero_point"; tensors.contains(zero_name)) {
    const bool is_packed = tensors[zero_name].dtype == "I32" && shape.size() == 2 && matrix.bits > 0;
    matrix.zeros = is_packed
                       ? unpack_integers(take_tensor(tensors, zero_name), matrix.scales.shape,
                                         {.bits = matrix.bits, .axis = 0, .bias = 1 << (matrix.bits - 1)})
                   : tensors[zero_name].dtype == "I8" ? decode_signed_bytes(take_tensor(tensors, zero_name))
                                                      : take_scales(tensors, zero_name);
    if (matrix.zeros->size() != matrix.scales.size())
      fail("{} has {} values; expected {}", zero_name, matrix.zeros->size(), matrix.scales.size());
  }
  matrix.groups = take_groups(tensors, name + "_g_idx", matrix);
  return decode_matrix(matrix, format, "scaled", std::move(parameters));
}

}  // namespace ulpgate
