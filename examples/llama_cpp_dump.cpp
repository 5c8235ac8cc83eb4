// Dumps every tensor that llama.cpp computes for a prompt, for `ulpgate check DIRECTORY --match`:
//
//   c++ -std=c++23 llama_cpp_dump.cpp -lllama -lggml -lggml-base -o llama_cpp_dump
//   ./llama_cpp_dump MODEL.gguf DIRECTORY TOKEN_ID...
//
// LLAMA_ARG_FLASH_ATTN=off selects unfused attention, as in llama.cpp's own programs.

#include <llama-cpp.h>

#include <filesystem>
#include <format>
#include <fstream>
#include <print>
#include <ranges>
#include <vector>

namespace {

namespace fs = std::filesystem;

void write_npy(const fs::path& path, const char* dtype, const std::string& shape,
               std::span<const char> bytes) {
  const std::string header =
      std::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}", dtype, shape);
  std::ofstream file(path.string() + ".npy", std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  std::print(file, "\x93NUMPY{:c}{:c}{:c}{:c}{:117}\n", 1, 0, 118, 0, header);
  file.write(bytes.data(), std::ssize(bytes)).flush();
}

// llama.cpp first asks whether to stop at a node, and then calls again with its result.
bool dump_node(ggml_tensor* node, bool is_query, void* directory) {
  if (is_query) return node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) && node->view_src == nullptr;
  static int count = 0;
  std::vector<char> bytes(ggml_nbytes(node));
  ggml_backend_tensor_get(node, bytes.data(), 0, bytes.size());
  write_npy(fs::path(static_cast<char*>(directory)) / std::format("{:05} {}", count++, node->name), "<f4",
            std::format("{}, {}, {}, {}", node->ne[3], node->ne[2], node->ne[1], node->ne[0]), bytes);
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4 || !fs::create_directories(argv[2])) {
    std::println(stderr, "usage: llama_cpp_dump MODEL.gguf NEW_DIRECTORY TOKEN_ID...");
    return 2;
  }
  const int token_count = argc - 3;
  ggml_backend_load_all();
  const llama_model_ptr model(llama_model_load_from_file(argv[1], llama_model_default_params()));
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = token_count;
  settings.cb_eval = dump_node;
  settings.cb_eval_user_data = argv[2];
  if (const char* fused = std::getenv("LLAMA_ARG_FLASH_ATTN");
      fused != nullptr && fused == std::string("off"))
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  const llama_context_ptr context(model ? llama_init_from_model(model.get(), settings) : nullptr);
  if (!context) return 1;

  std::vector<llama_token> tokens;
  for (const char* id : std::span(argv + 3, token_count)) tokens.push_back(std::stoi(id));
  write_npy(fs::path(argv[2]) / "input_ids", "<i4", std::format("{},", token_count),
            {reinterpret_cast<const char*>(tokens.data()), sizeof(llama_token) * token_count});
  // Otherwise the last layer is computed for the last token alone.
  std::vector<std::int8_t> has_logits(token_count, 1);
  llama_batch batch = llama_batch_get_one(tokens.data(), token_count);
  batch.logits = has_logits.data();
  return llama_decode(context.get(), batch) == 0 ? 0 : 1;
}
