// A small Llama engine in bf16, which knows nothing of ulpgate. It saves each tensor that it computes, under
// names of its own, and ulpgate finds the stages among them:
//
//   small_engine MODEL DUMP 101 102 103 ...
//   ulpgate check DUMP --model MODEL --match --junit check.xml
//
// MODEL has one bf16 model.safetensors, with tied embeddings and unscaled RoPE.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <format>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>
#include <vector>

namespace {

namespace fs = std::filesystem;
using Row = std::vector<float>;
using Rows = std::vector<Row>;

float round_to_bf16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return std::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

float compute_dot(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
}

// Each element of the result is function(row, column), rounded.
Rows generate_rows(std::size_t row_count, std::size_t width,
                   const std::function<float(std::size_t, std::size_t)>& function) {
  Rows rows(row_count, Row(width));
  for (std::size_t t = 0; t < row_count; ++t) {
    for (std::size_t i = 0; i < width; ++i) rows[t][i] = round_to_bf16(function(t, i));
  }
  return rows;
}

// As a NumPy file: a padded header, and the elements in row-major order.
template <typename Element>
void write_npy(const fs::path& path, std::string_view dtype, const std::vector<std::vector<Element>>& rows) {
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.write("\x93NUMPY\1\0\x76\0", 10);
  file << std::format("{:117}\n", std::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}, {})}}",
                                              dtype, rows.size(), rows[0].size()));
  for (const auto& row : rows)
    file.write(reinterpret_cast<const char*>(row.data()),
               static_cast<std::streamsize>(std::span(row).size_bytes()));
}

class Engine {
 public:
  Engine(const fs::path& model, fs::path dump)
      : config_(nlohmann::json::parse(std::ifstream(model / "config.json"))),
        weights_(model / "model.safetensors", std::ios::binary),
        dump_(std::move(dump)),
        head_size_(config_.at("hidden_size").get<std::size_t>() /
                   config_.at("num_attention_heads").get<std::size_t>()) {
    weights_.exceptions(std::ios::failbit | std::ios::badbit);
    std::streamsize header_size = 0;
    weights_.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
    std::string text(header_size, ' ');
    weights_.read(text.data(), header_size);
    header_ = nlohmann::json::parse(text);
    data_offset_ = weights_.tellg();
  }

  void run(const std::vector<std::int64_t>& tokens) {
    fs::create_directories(dump_);
    write_npy(dump_ / "input_ids.npy", "<i8", std::vector(1, tokens));
    const Rows embedding = read_weight("embed_tokens");
    Rows x;
    for (const std::int64_t token : tokens) x.push_back(embedding.at(token));
    for (int layer = 0; layer < config_.at("num_hidden_layers"); ++layer) {
      const auto read = [&](std::string_view name) {
        return read_weight(std::format("layers.{}.{}", layer, name));
      };
      Rows normalized = normalize(x, read("input_layernorm")[0]);
      const Rows q = rotate(multiply(normalized, read("self_attn.q_proj")));
      const Rows k = rotate(multiply(normalized, read("self_attn.k_proj")));
      const Rows v = multiply(normalized, read("self_attn.v_proj"));
      x = combine(x, multiply(attend(q, k, v), read("self_attn.o_proj")), std::plus());
      normalized = normalize(x, read("post_attention_layernorm")[0]);
      const Rows gated =
          combine(multiply(normalized, read("mlp.gate_proj")), multiply(normalized, read("mlp.up_proj")),
                  [](float gate, float up) { return gate / (1 + std::exp(-gate)) * up; });
      x = combine(x, multiply(gated, read("mlp.down_proj")), std::plus());
    }
    multiply(normalize(x, read_weight("norm")[0]), embedding);
  }

 private:
  // The only code that is here for the check.
  Rows save(Rows rows) {
    write_npy(dump_ / std::format("{:04}.npy", saved_count_++), "<f4", rows);
    return rows;
  }

  Rows read_weight(const std::string& name) {
    const nlohmann::json& entry = header_.at(std::format("model.{}.weight", name));
    const std::vector<std::size_t> shape = entry.at("shape");
    const std::size_t row_count = shape.size() == 2 ? shape[0] : 1;
    std::vector<std::uint16_t> bits(row_count * shape.back());
    weights_.seekg(data_offset_ + entry.at("data_offsets")[0].get<std::streamoff>());
    weights_.read(reinterpret_cast<char*>(bits.data()),
                  static_cast<std::streamsize>(std::span(bits).size_bytes()));
    return generate_rows(row_count, shape.back(), [&](auto n, auto i) {
      return std::bit_cast<float>(std::uint32_t{bits[n * shape.back() + i]} << 16);
    });
  }

  Rows multiply(const Rows& x, const Rows& weight) {
    return save(
        generate_rows(x.size(), weight.size(), [&](auto t, auto n) { return compute_dot(x[t], weight[n]); }));
  }

  Rows combine(const Rows& a, const Rows& b, const std::function<float(float, float)>& function) {
    return save(
        generate_rows(a.size(), a[0].size(), [&](auto t, auto i) { return function(a[t][i], b[t][i]); }));
  }

  Rows normalize(const Rows& x, const Row& gain) {
    const float epsilon = config_.at("rms_norm_eps");
    Row scales;
    for (const Row& row : x)
      scales.push_back(1 / std::sqrt(compute_dot(row, row) / static_cast<float>(row.size()) + epsilon));
    return save(generate_rows(x.size(), gain.size(),
                              [&](auto t, auto i) { return round_to_bf16(x[t][i] * scales[t]) * gain[i]; }));
  }

  Rows rotate(const Rows& x) {
    const float base = config_.at("rope_theta");
    const std::size_t half = head_size_ / 2;
    return save(generate_rows(x.size(), x[0].size(), [&](auto t, auto i) {
      const float angle =
          static_cast<float>(t) / std::pow(base, static_cast<float>(i % half) / static_cast<float>(half));
      const float partner = i % head_size_ < half ? -x[t][i + half] : x[t][i - half];
      return x[t][i] * round_to_bf16(std::cos(angle)) + partner * round_to_bf16(std::sin(angle));
    }));
  }

  Rows attend(const Rows& q, const Rows& k, const Rows& v) {
    const std::size_t group_size = q[0].size() / k[0].size();
    Rows y(q.size(), Row(q[0].size()));
    for (std::size_t t = 0; t < q.size(); ++t) {
      for (std::size_t head = 0; head < q[0].size() / head_size_; ++head) {
        const std::size_t shared = head / group_size * head_size_;
        Row weights(t + 1);
        for (std::size_t u = 0; u <= t; ++u)
          weights[u] = compute_dot(std::span(q[t]).subspan(head * head_size_, head_size_),
                                   std::span(k[u]).subspan(shared)) /
                       std::sqrt(static_cast<float>(head_size_));
        const float largest = std::ranges::max(weights);
        for (float& weight : weights) weight = std::exp(weight - largest);
        const float total = std::reduce(weights.begin(), weights.end());
        for (std::size_t i = 0; i < head_size_; ++i) {
          float sum = 0;
          for (std::size_t u = 0; u <= t; ++u) sum += weights[u] * v[u][shared + i];
          y[t][head * head_size_ + i] = round_to_bf16(sum / total);
        }
      }
    }
    return save(y);
  }

  nlohmann::json config_;
  nlohmann::json header_;
  std::ifstream weights_;
  std::streamoff data_offset_ = 0;
  fs::path dump_;
  std::size_t head_size_;
  int saved_count_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("usage: small_engine MODEL DUMP TOKEN...");
  std::vector<std::int64_t> tokens;
  for (const char* word : std::span(argv, argc).subspan(3)) tokens.push_back(std::stoll(word));
  Engine(argv[1], argv[2]).run(tokens);
} catch (const std::exception& error) {
  std::fprintf(stderr, "small_engine: %s\n", error.what());
  return 2;
}
