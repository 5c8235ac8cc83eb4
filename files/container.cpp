#include "files/container.h"

#include <charconv>
#include <ranges>

#include "core/text.h"

namespace ulpgate {

Problem make_truncation_problem(const MappedFile& file, Index expected_bytes) {
  return {"truncated", file.path(), "",
          format_text("is truncated: expected {} bytes, found {}", expected_bytes, file.size())};
}

Problem make_unsupported_problem(const MappedFile& file, std::string_view kind) {
  return {"format-unsupported", file.path(), "", format_text("is {}, which ulpgate does not read", kind)};
}

std::optional<LayerName> split_layer_name(std::string_view name) {
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    std::uint32_t index = 0;
    const auto [end, error] = std::from_chars(name.data() + dot + 1, name.data() + name.size(), index);
    const std::string_view rest = name.substr(end - name.data());
    if (error == std::errc() && rest.starts_with('.')) return {{name.substr(0, dot), index, rest.substr(1)}};
  }
  return std::nullopt;
}

void rename_tensors(Container& container, const std::function<std::string(const std::string&)>& get_name) {
  const auto get_key = [&](const std::string& name) {
    const std::string key = get_name(name);
    return key.empty() ? name : key;
  };
  Tensors renamed;
  for (auto& [name, tensor] : container.tensors) {
    const std::string key = get_key(name);
    renamed[renamed.contains(key) ? name + " (again)" : key] = std::move(tensor);
  }
  container.tensors = std::move(renamed);
  container.lost = std::ranges::to<std::set>(container.lost | std::views::transform(get_key));
}

void place_tensors(const MappedFile& file, Index data_start, std::vector<Declared> declared, Index padding,
                   Container& container, Problems& problems) {
  std::sort(declared.begin(), declared.end(), [](const Declared& a, const Declared& b) {
    return std::pair(a.bytes.begin, a.bytes.end) < std::pair(b.bytes.begin, b.bytes.end);
  });
  const std::size_t known_problems = problems.size();
  const Index available = file.size() - data_start;
  Index end = 0;
  Index unused = 0;
  std::string furthest;
  for (const Declared& entry : declared) {
    const Index skipped_bytes = entry.bytes.begin - end;
    const bool overlaps = skipped_bytes < 0 && entry.bytes.size() > 0;
    // In a file that was cut short, the tensors past the cut still follow each other.
    const bool is_outlier = entry.bytes.end > available && skipped_bytes > padding && container.lost.empty();
    if (overlaps)
      problems.push_back({"offsets-overlap", file.path(), entry.name, "shares bytes with " + furthest});
    if (is_outlier) {
      problems.push_back(
          {"offsets-out-of-range", file.path(), entry.name,
           format_text("ends at byte {}, but the file has {}", data_start + entry.bytes.end, file.size())});
    }
    if (overlaps || entry.bytes.end > available) {
      container.lost.insert(entry.name);
    } else {
      container.tensors[entry.name] =
          file.tensor(entry.name, entry.dtype, entry.shape, data_start + entry.bytes.begin);
    }
    if (is_outlier || entry.bytes.end <= end) continue;
    unused += skipped_bytes > padding ? skipped_bytes : 0;
    end = entry.bytes.end;
    furthest = entry.name;
  }
  if (end > std::max<Index>(0, available))
    problems.push_back(make_truncation_problem(file, data_start + end));
  unused += available - end > padding ? available - end : 0;
  if (unused > 0 && problems.size() == known_problems && container.lost.empty()) {
    problems.push_back(
        {"unclaimed-bytes", file.path(), "", format_text("has {} bytes that belong to no tensor", unused)});
  }
  container.is_listed = true;
}

}  // namespace ulpgate
