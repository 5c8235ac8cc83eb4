#include "files/pickle.h"

#include <map>
#include <utility>

#include "core/text.h"

namespace ulpgate {
namespace {

constexpr std::size_t kMaxStepCount = 2'000'000;  // a tensor takes about 35

using Kind = PickleObject::Kind;
using Reference = PickleObject::Reference;

// Types that safetensors has no name for keep PyTorch's.
std::optional<std::string_view> find_dtype(std::string_view name) {
  struct Dtype {
    std::string_view stored, torch, storage_class;
  };
  static constexpr auto kDtypes = std::to_array<Dtype>({{"F16", "float16", "HalfStorage"},
                                                        {"BF16", "bfloat16", "BFloat16Storage"},
                                                        {"F32", "float32", "FloatStorage"},
                                                        {"F64", "float64", "DoubleStorage"},
                                                        {"I64", "int64", "LongStorage"},
                                                        {"I32", "int32", "IntStorage"},
                                                        {"I16", "int16", "ShortStorage"},
                                                        {"I8", "int8", "CharStorage"},
                                                        {"U8", "uint8", "ByteStorage"},
                                                        {"BOOL", "bool", "BoolStorage"},
                                                        {"C64", "complex64", "ComplexFloatStorage"},
                                                        {"C128", "complex128", "ComplexDoubleStorage"},
                                                        {"I8", "qint8", "QInt8Storage"},
                                                        {"U8", "quint8", "QUInt8Storage"},
                                                        {"I32", "qint32", "QInt32Storage"},
                                                        {"U8", "quint4x2", "QUInt4x2Storage"},
                                                        {"U8", "quint2x4", "QUInt2x4Storage"},
                                                        {"U8", "bits8", "UntypedStorage"},
                                                        {"U16", "uint16", "-"},
                                                        {"U32", "uint32", "-"},
                                                        {"U64", "uint64", "-"},
                                                        {"F8_E4M3", "float8_e4m3fn", "-"},
                                                        {"F8_E5M2", "float8_e5m2", "-"},
                                                        {"F8_E4M3FNUZ", "float8_e4m3fnuz", "-"},
                                                        {"F8_E5M2FNUZ", "float8_e5m2fnuz", "-"},
                                                        {"F8_E8M0", "float8_e8m0fnu", "-"},
                                                        {"U8", "float4_e2m1fn_x2", "-"},
                                                        {"U16", "bits16", "-"},
                                                        {"U32", "complex32", "-"}});
  for (const Dtype& dtype : kDtypes) {
    if (name == dtype.torch || name == dtype.storage_class) return dtype.stored;
  }
  return std::nullopt;
}

PickleObject find_allowed_name(std::string_view module, std::string_view name) {
  static const std::vector<std::string> allowed = {"collections.OrderedDict",
                                                   "collections.Counter",
                                                   "_codecs.encode",
                                                   "builtins.bytearray",
                                                   "builtins.bytes",
                                                   "builtins.set",
                                                   "builtins.complex",
                                                   "torch.Size",
                                                   "torch.device",
                                                   "torch.Tensor",
                                                   "torch.*Tensor",
                                                   "torch.per_tensor_*",
                                                   "torch.per_channel_*",
                                                   "torch.int[1-7]",
                                                   "torch.uint[1-7]",
                                                   "torch.nn.parameter.Parameter",
                                                   "torch.serialization._get_layout",
                                                   "torch._tensor._rebuild_from_type_v2",
                                                   "torch._utils._rebuild_*"};
  const bool is_torch = module == "torch" || module == "torch.cuda" || module == "torch.storage";
  if (const auto dtype = find_dtype(name); dtype && is_torch) return {Kind::dtype, 0, *dtype};
  // Protocol 2 spells the module as Python 2 did.
  const std::string qualified =
      format_text("{:.100}.{:.100}", module == "__builtin__" ? "builtins" : module, name);
  if (!matches_any(allowed, qualified))
    throw ForbiddenName(format_text("the pickle names {}, which is code, not weights", qualified));
  return {Kind::global, 0, name};
}

class Unpickler : Pickle {
 public:
  explicit Unpickler(ByteReader& in) : in_(in) {}

  Pickle read() && {
    std::size_t step_count = 0;
    for (char opcode = in_.read<char>(); opcode != '.'; opcode = in_.read<char>()) {
      if (++step_count > kMaxStepCount) fail("the pickle has more than {} instructions", kMaxStepCount);
      step(opcode);
    }
    root = pop();
    return std::move(*this);
  }

 private:
  void step(char opcode) {
    switch (opcode) {
      case '\x80': protocol = in_.read<std::uint8_t>(); break;
      case '\x95': in_.take(8); break;  // FRAME
      case '(': marks_.push_back(stack_.size()); break;
      case 'N': push({}); break;
      case '\x88':  // True
      case '\x89': push({Kind::integer, opcode == '\x88'}); break;
      case 'G': push({Kind::other, 0, in_.take(8)}); break;  // a float
      case 'K': push({Kind::integer, in_.read<std::uint8_t>()}); break;
      case 'M': push({Kind::integer, in_.read<std::uint16_t>()}); break;
      case 'J': push({Kind::integer, in_.read<std::int32_t>()}); break;
      case '\x8a': push(read_long_integer(in_.take(in_.read<std::uint8_t>()))); break;
      case 'X':
      case 'B':
      case 'T': push({Kind::text, 0, in_.take(in_.read<std::uint32_t>())}); break;
      case '\x8c':
      case 'C':
      case 'U': push({Kind::text, 0, in_.take(in_.read<std::uint8_t>())}); break;
      case '}': push({Kind::dict}); break;
      case ']':
      case '\x8f':  // a set
      case ')': push({Kind::sequence}); break;
      case 't': push({Kind::sequence, 0, {}, pop_to_mark()}); break;
      case '\x85':
      case '\x86':
      case '\x87': push({Kind::sequence, 0, {}, pop(static_cast<unsigned char>(opcode) - 0x84)}); break;
      case 'a': extend(pop(1), Kind::sequence); break;
      case '\x90':
      case 'e': extend(pop_to_mark(), Kind::sequence); break;
      case 's': extend(pop(2), Kind::dict); break;
      case 'u': extend(pop_to_mark(), Kind::dict); break;
      case 'q': memo_[in_.read<std::uint8_t>()] = top(); break;
      case 'r': memo_[in_.read<std::uint32_t>()] = top(); break;
      case '\x94': memo_.emplace(memo_.size(), top()); break;
      case 'h': load_memo(in_.read<std::uint8_t>()); break;
      case 'j': load_memo(in_.read<std::uint32_t>()); break;
      case 'c': {
        const std::string_view module = in_.line();
        push(find_allowed_name(module, in_.line()));
        break;
      }
      case '\x93': {
        const std::vector<Reference> name = pop(2);
        push(find_allowed_name(get(name[0], Kind::text).text, get(name[1], Kind::text).text));
        break;
      }
      case 'Q': break;  // a persistent id stands for its storage
      case '\x81':      // NEWOBJ
      case 'R': {
        const std::vector<Reference> call = pop(2);
        reduce(call[0], call[1]);
        break;
      }
      case 'b': pop(); break;  // attributes, such as a state dict's _metadata
      default:
        fail("the pickle has the instruction 0x{:02x}, which a state dict does not need",
             static_cast<unsigned char>(opcode));
    }
  }

  static PickleObject read_long_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(Index)) return {};
    Index value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(&value));
    return {Kind::integer, value};
  }

  // What calling a global would return. Those that build no container or tensor give an inert object.
  void reduce(Reference callable, Reference arguments) {
    if (get(callable, Kind::global).text == "_rebuild_from_type_v2") {
      const std::vector<Reference>& call = get(arguments, Kind::sequence).items;
      if (call.size() < 3) fail("the pickle calls _rebuild_from_type_v2 with {} arguments", call.size());
      std::tie(callable, arguments) = std::pair(call[0], call[2]);
    }
    const std::string_view name = get(callable, Kind::global).text;
    const std::vector<Reference>& args = get(arguments, Kind::sequence).items;
    const bool returns_first = name.starts_with("_rebuild_parameter") || name == "Parameter" ||
                               name == "Size" || name == "set" ||
                               name == "_rebuild_device_tensor_from_cpu_tensor";
    if (returns_first && !args.empty()) return stack_.push_back(args[0]);
    if (name == "OrderedDict" || name == "Counter") return push(make_dict(args));
    constexpr std::ptrdiff_t kMaxArgumentCount = 8;
    if (!name.starts_with("_rebuild_")) return push({});
    push({Kind::tensor,
          0,
          name,
          {args.begin(), args.begin() + std::min(std::ssize(args), kMaxArgumentCount)}});
  }

  // Python 2 passed an OrderedDict its items as a list of pairs.
  PickleObject make_dict(const std::vector<Reference>& args) {
    PickleObject dict{Kind::dict};
    if (args.empty() || objects[args[0]].kind != Kind::sequence) return dict;
    for (const Reference pair : std::exchange(objects[args[0]].items, {})) {
      if (get(pair, Kind::sequence).items.size() == 2) dict.items.append_range(objects[pair].items);
    }
    return dict;
  }

  void push(PickleObject object) {
    stack_.push_back(static_cast<Reference>(objects.size()));
    objects.push_back(std::move(object));
  }
  [[nodiscard]] Reference top() const {
    if (stack_.empty()) fail("the pickle reads from an empty stack");
    return stack_.back();
  }
  std::vector<Reference> pop(std::size_t count) {
    if (count > stack_.size()) fail("the pickle reads from an empty stack");
    std::vector<Reference> items(stack_.end() - static_cast<Index>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  Reference pop() { return pop(1)[0]; }
  std::vector<Reference> pop_to_mark() {
    if (marks_.empty()) fail("the pickle has an opcode with no matching MARK");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }
  void extend(const std::vector<Reference>& items, Kind kind) {
    static_cast<void>(get(top(), kind));
    objects[top()].items.insert(objects[top()].items.end(), items.begin(), items.end());
  }
  void load_memo(std::size_t slot) {
    if (!memo_.contains(slot)) fail("the pickle reads a memo slot that it never stored");
    stack_.push_back(memo_[slot]);
  }

  ByteReader& in_;
  std::vector<Reference> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::size_t, Reference> memo_;
};

}  // namespace

const PickleObject& Pickle::get(Reference reference, Kind kind) const {
  if (objects[reference].kind != kind) fail("the pickle is not one that torch.save writes");
  return objects[reference];
}

Pickle read_pickle(ByteReader& in) { return Unpickler(in).read(); }

}  // namespace ulpgate
