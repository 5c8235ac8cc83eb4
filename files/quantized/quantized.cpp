#include "files/quantized/quantized.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "files/quantized/decoders.h"
#include "files/quantized/minifloat.h"

namespace ulpgate {
namespace {

// A matrix that is stored in several tensors, and how to decode it.
struct EncodedMatrix {
  std::string name;
  std::function<Tensor()> decode;
};

// The matrix, if `name` is the part by which its format is recognized.
std::optional<EncodedMatrix> recognize_matrix(Tensors& tensors, const std::string& name,
                                              const Json& settings) {
  const std::size_t state = name.find(".weight.quant_state.bitsandbytes__");
  const std::string module = name.substr(0, state != std::string::npos ? state : name.rfind('.'));
  const std::string weight = module + ".weight";
  const auto get_dtype = [&](const std::string& other) {
    return tensors.contains(other) ? tensors.at(other).dtype : "";
  };
  if (state != std::string::npos)
    return {{weight, [=, &tensors] { return decode_bitsandbytes_4_bits(tensors, weight, name); }}};
  if (name.ends_with(".weight.absmax")) {
    const std::string prefix = module + ".quant_state.";
    if (const auto next = tensors.lower_bound(prefix);
        next == tensors.end() || !next->first.starts_with(prefix))
      return {{module, []() -> Tensor { fail("its quant_state is missing"); }}};
  }
  if (name.ends_with(".SCB"))
    return {{weight, [=, &tensors] { return decode_bitsandbytes_int8(tensors, module); }}};
  if (name.ends_with(".qweight") || name.ends_with(".qzeros"))
    return {{weight, [=, &tensors, &settings] { return decode_gptq_or_awq(tensors, module, settings); }}};
  if (name.ends_with(".scales") && get_dtype(weight) == "U32")
    return {{weight, [=, &tensors, &settings] { return decode_mlx(tensors, module, settings); }}};

  std::string scaled = name.ends_with(".scale_weight") || name.ends_with(".scale") ? weight : "";
  for (const std::string_view suffix : {"_scale", "_scale_inv"}) {
    if (name.ends_with(suffix)) scaled = name.substr(0, name.size() - suffix.size());
  }
  const std::string dtype = get_dtype(scaled);
  // Bytes with one scale are some other packing, such as of ternary weights.
  const bool is_fp4 = dtype == "U8" && tensors.at(name).size() > 1;
  if (!scaled.empty() &&
      (find_fp8_type(dtype) != nullptr || dtype == "I8" || is_fp4 || tensors.contains(scaled + "_packed")))
    return {{scaled, [=, &tensors, &settings] { return decode_scaled(tensors, scaled, name, settings); }}};
  return std::nullopt;
}

// What is left of a matrix that cannot be decoded would only be reported again.
void remove_parts(Tensors& tensors, const std::string& name) {
  const std::string prefix = name.substr(0, name.rfind('.') + 1);
  if (prefix.empty()) return;
  for (auto part = tensors.lower_bound(prefix); part != tensors.end() && part->first.starts_with(prefix);)
    part = part->first.ends_with(".bias") ? std::next(part) : tensors.erase(part);
}

// The static scales of activations and of the key-value cache, which are not weights.
bool is_activation_parameter(std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  constexpr auto kLeaves = std::to_array<std::string_view>(
      {"input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale",
       "scale_input", "output_scale", "k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale"});
  return std::ranges::contains(kLeaves, leaf);
}

}  // namespace

Tensor take_tensor(Tensors& tensors, const std::string& name, std::string_view dtype,
                   std::optional<Index> size) {
  auto entry = tensors.extract(name);
  if (!entry) fail("{} is missing", name);
  const Tensor& tensor = entry.mapped();
  if (!dtype.empty() && tensor.dtype != dtype)
    fail("{} has dtype {}; expected {}", name, tensor.dtype, dtype);
  if (size && tensor.size() != *size) fail("{} has {} values; expected {}", name, tensor.size(), *size);
  return tensor;
}

void decode_quantized(Container& weights, const Json& settings, Problems& problems) {
  Tensors& tensors = weights.tensors;
  const auto names = std::ranges::to<std::vector<std::string>>(std::views::keys(tensors));
  // A part that a damaged file lost has been reported already.
  const auto has_lost_part = [&](const std::string& name) {
    const std::string prefix = name.substr(0, name.rfind('.') + 1);
    const auto next = weights.lost.lower_bound(prefix);
    return next != weights.lost.end() && next->starts_with(prefix);
  };
  bool is_quantized = !settings.empty();
  for (const std::string& name : names) {
    const std::optional<EncodedMatrix> matrix =
        tensors.contains(name) ? recognize_matrix(tensors, name, settings) : std::nullopt;
    if (!matrix) continue;
    is_quantized = true;
    const auto reject = [&, file = tensors.at(name).file](const char* reason) {
      if (!has_lost_part(matrix->name))
        problems.push_back({"quantization-state", file, matrix->name, reason});
      remove_parts(tensors, matrix->name);
      weights.lost.insert(matrix->name);
    };
    try {
      tensors.insert_or_assign(matrix->name, matrix->decode());
    } catch (const Error& error) {
      reject(error.what());
    } catch (const Json::exception& error) {
      reject(error.what());
    }
  }
  for (const std::string& name : names) {
    if (is_quantized && is_activation_parameter(name)) weights.auxiliary.insert(tensors.extract(name));
  }
  for (Tensors* group : {&tensors, &weights.auxiliary}) {
    for (Tensor& tensor : std::views::values(*group)) {
      if (const Minifloat* type = find_fp8_type(tensor.dtype)) tensor = decode_minifloats(tensor, *type);
    }
  }
}

}  // namespace ulpgate
