#include "files/pytorch.h"

#include <ranges>

#include "files/json.h"
#include "files/pickle.h"
#include "files/quantized/quantization.h"
#include "files/strided.h"
#include "files/zip_archive.h"

namespace ulpgate {
namespace {

using Kind = PickleObject::Kind;
using Reference = PickleObject::Reference;

constexpr std::string_view kLegacyMagic = "\x80\x02\x8a\x0a";

// Finds the tensors in a pickle, however it nests them.
class TensorCollector {
 public:
  // `storages` are bytes, by their keys. Each takes the name of a tensor that uses it.
  TensorCollector(const MappedFile& file, const Pickle& pickle, Tensors& storages, Problems& problems)
      : file_(file), pickle_(pickle), storages_(storages), problems_(problems) {}

  Container collect() && {
    weights_ = find_weights(pickle_.root, 0).value_or(pickle_.root);
    visit(pickle_.root, "", !has_matrix(weights_));
    container_.is_listed = true;
    return std::move(container_);
  }

 private:
  static constexpr std::size_t kMaxDepth = 64;

  [[nodiscard]] auto list_entries(Reference dict) const {
    return pickle_.objects[dict].items | std::views::pairwise | std::views::stride(2);
  }

  [[nodiscard]] bool has_matrix(Reference dict) const {
    return pickle_.objects[dict].kind == Kind::dict &&
           std::ranges::any_of(list_entries(dict), [&](const auto& entry) {
             const PickleObject& value = pickle_.objects[std::get<1>(entry)];
             return value.kind == Kind::tensor && value.items.size() > 2 &&
                    pickle_.objects[value.items[2]].items.size() > 1;
           });
  }

  // The state dict under one of the usual keys of a training checkpoint.
  [[nodiscard]] std::optional<Reference> find_weights(Reference dict, int depth) const {
    constexpr int kMaxSearchDepth = 3;
    if (pickle_.objects[dict].kind != Kind::dict || depth == kMaxSearchDepth) return std::nullopt;
    for (const std::string_view name : {"state_dict", "model", "model_state_dict", "model_state", "module",
                                        "net", "network", "weights", "params"}) {
      for (const auto [key, value] : list_entries(dict)) {
        if (pickle_.objects[key].text == name && pickle_.objects[value].kind == Kind::dict)
          return find_weights(value, depth + 1).value_or(value);
      }
    }
    return std::nullopt;
  }

  // `is_weight` says that tensors here are the model's, as all are if no dict has matrices of its own.
  void visit(Reference reference, const std::string& name, bool is_weight) {
    constexpr std::size_t kMaxNameBytes = 256 << 20;
    name_bytes_ += name.size() + 128;
    if (name_bytes_ > kMaxNameBytes) fail("the pickle has too many entries");
    const PickleObject& object = pickle_.objects[reference];
    if (object.kind == Kind::tensor) return add_tensor(object, name.empty() ? "tensor" : name, is_weight);
    if ((object.kind != Kind::dict && object.kind != Kind::sequence) ||
        std::ranges::contains(path_, reference))
      return;
    if (path_.size() == kMaxDepth) fail("the pickle is nested more than {} deep", kMaxDepth);
    path_.push_back(reference);
    const bool is_weights = reference == weights_;
    const std::string prefix = name.empty() || is_weights ? "" : name + ".";
    const bool is_dict = object.kind == Kind::dict;
    for (std::size_t i = is_dict ? 1 : 0; i < object.items.size(); i += is_dict ? 2 : 1) {
      const PickleObject key =
          is_dict ? copy_key(object.items[i - 1]) : PickleObject{Kind::integer, static_cast<Index>(i)};
      const std::string child =
          prefix + (key.kind == Kind::text ? std::string(key.text) : std::to_string(key.integer));
      const PickleObject& value = pickle_.objects[object.items[i]];
      if (is_weights && value.kind != Kind::tensor) container_.other_keys.insert(child);
      if (!value.items.empty())
        visit(object.items[i], child,
              (is_weights && value.kind == Kind::tensor) || (is_weight && is_inside_weights()));
    }
    path_.pop_back();
  }

  [[nodiscard]] bool is_inside_weights() const { return std::ranges::contains(path_, weights_); }

  [[nodiscard]] PickleObject copy_key(Reference reference) const {
    constexpr std::size_t kMaxKeyLength = 4096;
    const PickleObject& key = pickle_.objects[reference];
    if (key.text.size() > kMaxKeyLength) fail("the pickle has a key of {} bytes", key.text.size());
    return {key.kind, key.kind == Kind::integer ? key.integer : reference, key.text};
  }

  void add_tensor(const PickleObject& object, const std::string& name, bool is_weight) {
    try {
      if (!(is_weight ? container_.tensors : container_.auxiliary)
               .emplace(name, make_tensor(object, name))
               .second &&
          is_weight)
        problems_.push_back({"duplicate-name", file_.path(), name, "is in the pickle twice"});
    } catch (const Error& error) {
      problems_.push_back(to_problem("offsets-out-of-range", file_.path(), name, error));
      container_.lost.insert(name);
    }
  }

  [[nodiscard]] Shape read_integers(Reference sequence) const {
    const std::vector<Reference>& items = pickle_.get(sequence, Kind::sequence).items;
    if (items.size() > 16) fail("has {} axes", items.size());
    Shape values;
    for (const Reference item : items) values.push_back(pickle_.get(item, Kind::integer).integer);
    return values;
  }

  // The arguments are storage, offset, shape, strides, two of autograd, in version 3 a dtype, and flags.
  // A storage is ("storage", class, key, device, count).
  [[nodiscard]] Tensor make_tensor(const PickleObject& object, const std::string& name) const {
    const std::vector<Reference>& args = object.items;
    if (object.text == "_rebuild_meta_tensor_no_storage")
      fail("was saved from the meta device, so it has no values");
    if (!object.text.starts_with("_rebuild_tensor") || args.size() < 4) {
      Tensor opaque = file_.tensor(name, "U8", {0}, 0);
      opaque.quantization =
          std::make_shared<Quantization>(format_text("PyTorch's {}", object.text.substr(9)));
      return opaque;
    }
    const std::vector<Reference>& id = pickle_.get(args[0], Kind::sequence).items;
    if (id.size() < 3) fail("has no storage");
    const auto storage = storages_.find(pickle_.get(id[2], Kind::text).text);
    if (storage == storages_.end())
      fail("its storage {:.100} is not in the file", pickle_.objects[id[2]].text);
    storage->second.name = name;
    const bool has_dtype = object.text.ends_with("v3") && args.size() > 6;
    const std::string dtype(pickle_.get(has_dtype ? args[6] : id[1], Kind::dtype).text);
    const Tensor tensor =
        make_strided_view(storage->second, name, dtype, read_integers(args[2]), read_integers(args[3]),
                          pickle_.get(args[1], Kind::integer).integer);
    return has_negation_flag(args.back()) ? negate(tensor) : tensor;
  }

  [[nodiscard]] bool has_negation_flag(Reference flags) const {
    return pickle_.objects[flags].kind == Kind::dict &&
           std::ranges::any_of(list_entries(flags), [&](const auto& entry) {
             return pickle_.objects[std::get<0>(entry)].text == "neg" &&
                    pickle_.objects[std::get<1>(entry)].integer != 0;
           });
  }

  static Tensor negate(const Tensor& stored) {
    if (!stored.format()) return stored;
    Tensor negated =
        Tensor::from_generator(stored.name, stored.shape, *stored.format(), [stored](Range elements) {
          const Matrix values = stored.read_rows(elements, 1);
          return Matrix::generate(values.format(), values.rows(), 1,
                                  [&](Index i, Index) { return -values.get(i, 0); });
        });
    negated.file = stored.file;
    return negated;
  }

  const MappedFile& file_;
  const Pickle& pickle_;
  Tensors& storages_;
  Problems& problems_;
  Container container_;
  Reference weights_ = 0;
  std::vector<Reference> path_;
  std::size_t name_bytes_ = 0;
};

Container read_archive(const MappedFile& file, const Tensors& members,
                       const std::map<std::string, std::uint32_t>& checksums, Problems& problems) {
  constexpr std::string_view kPickleName = "data.pkl";
  const auto data =
      std::ranges::find_if(members, [&](const auto& member) { return member.first.ends_with(kPickleName); });
  const std::string directory =
      data == members.end() ? "" : data->first.substr(0, data->first.size() - kPickleName.size());
  const auto order = members.find(directory + "byteorder");
  const char* other_kind = data == members.end() ? "a ZIP archive that torch.save did not write"
                           : members.contains(directory + "constants.pkl") ? "a TorchScript archive"
                           : order != members.end() && order->second.bytes() == 3
                               ? "a big-endian PyTorch file"
                               : nullptr;
  if (other_kind != nullptr) {
    problems.push_back(make_unsupported_problem(file, other_kind));
    return {};
  }
  if (data->second.bytes() > kMaxTextBytes) fail("has a pickle of over {} bytes", kMaxTextBytes);

  const std::string storage_prefix = directory + "data/";
  Tensors storages;
  for (const auto& [name, member] : members) {
    if (name.starts_with(storage_prefix)) storages.emplace(name.substr(storage_prefix.size()), member);
  }
  const Bytes bytes = data->second.fetch({0, data->second.bytes()});
  ByteReader in(view_text(bytes));
  const Pickle pickle = read_pickle(in);
  Container container = TensorCollector(file, pickle, storages, problems).collect();
  // With torch.serialization.set_crc32_options(False), each is 0.
  for (const auto& [name, crc] : checksums) {
    const bool is_storage = name.starts_with(storage_prefix);
    if (crc != 0)
      container.checksums.push_back(
          {is_storage ? storages.at(name.substr(storage_prefix.size())) : members.at(name), crc});
  }
  if (pickle.protocol > 3 && file.path().ends_with(".bin")) {
    container.loader_problems.push_back(
        {"pickle-protocol", file.path(), "",
         format_text("has pickle protocol {}, which torch.load(weights_only=True) rejects",
                     pickle.protocol)});
  }
  return container;
}

// Five pickles: a magic number, a version, facts of the system, the object, and the keys of its storages.
// Each storage follows, after its count of elements.
Container read_legacy_file(const MappedFile& file, Problems& problems) {
  ByteReader in(file.text());
  for (int i = 0; i < 3; ++i) read_pickle(in);
  const Pickle pickle = read_pickle(in);
  std::map<std::string_view, Index> element_bytes;
  for (const PickleObject& id : pickle.objects) {
    if (id.kind == Kind::sequence && id.items.size() > 2 && pickle.objects[id.items[0]].text == "storage")
      element_bytes[pickle.objects[id.items[2]].text] =
          get_dtype_bits(pickle.objects[id.items[1]].text).value_or(8) / 8;
  }
  const Pickle keys = read_pickle(in);
  Tensors storages;
  for (const Reference item : keys.get(keys.root, Kind::sequence).items) {
    const std::string_view key = keys.get(item, Kind::text).text;
    const auto count = std::min<std::uint64_t>(in.read<std::uint64_t>(), 1ULL << 50);
    const Index start = in.position();
    storages.emplace(key, file.tensor("", "U8", {std::ssize(in.take(count * element_bytes[key]))}, start));
  }
  return TensorCollector(file, pickle, storages, problems).collect();
}

}  // namespace

bool is_pytorch_file(const MappedFile& file) {
  return file.text().starts_with("PK\x03\x04") || file.text().starts_with(kLegacyMagic);
}

Container read_pytorch(const MappedFile& file, Problems& problems) {
  const bool is_legacy = file.text().starts_with(kLegacyMagic);
  const char* rule = is_legacy ? "header" : "truncated";  // a ZIP's directory is at its end
  try {
    if (is_legacy) return read_legacy_file(file, problems);
    std::map<std::string, std::uint32_t> checksums;
    const Tensors members = read_zip(file, &checksums);
    rule = "header";
    return read_archive(file, members, checksums, problems);
  } catch (const ForbiddenName& error) {
    problems.push_back(to_problem("pickle-forbidden", file.path(), "", error));
  } catch (const EndOfBytes& end) {
    problems.push_back(is_legacy ? make_truncation_problem(file, end.needed)
                                 : Problem{rule, file.path(), "", "has a pickle that ends early"});
  } catch (const Error& error) {
    problems.push_back(to_problem(rule, file.path(), "", error));
  }
  return {};
}

}  // namespace ulpgate
