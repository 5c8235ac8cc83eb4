#include "core/weight_cache.h"

namespace ulpgate {
namespace {

constexpr Index kMaxSmallBytes = 1 << 16;
constexpr Index kTokensBeforePacking = 8;  // packing takes about as long as ten tokens

}  // namespace

WeightCache::Entry* WeightCache::find_entry(const Expr& weight, Range rows) {
  for (auto [entry, end] = entries_.equal_range(&*weight); entry != end; ++entry) {
    if (entry->second.rows == rows) return &entry->second;
  }
  return nullptr;
}

const PackedGemv* WeightCache::get_packed(const Operators& operators, const Expr& weight, Range rows) {
  Entry* entry = find_entry(weight, rows);
  if (entry == nullptr) return nullptr;
  if (++entry->token_count == kTokensBeforePacking && entry->value.bytes() <= remaining_bytes_) {
    entry->packed = operators.prepare_weight(weight->format, entry->value);
    if (entry->packed) remaining_bytes_ -= entry->value.bytes();
  }
  return entry->packed ? &entry->packed : nullptr;
}

Matrix WeightCache::get(const Expr& weight, Range rows, bool keeps_if_small,
                        const std::function<Matrix()>& prepare) {
  if (const Entry* entry = find_entry(weight, rows)) return entry->value;
  Matrix value = prepare();
  const Index cost = keeps_if_small && value.bytes() <= kMaxSmallBytes ? 0 : value.bytes();
  if (cost <= remaining_bytes_) {
    remaining_bytes_ -= cost;
    entries_.emplace(&*weight, Entry{weight, rows, value});
  }
  return value;
}

}  // namespace ulpgate
