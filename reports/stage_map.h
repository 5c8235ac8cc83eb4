#pragma once

#include <string>

#include "core/model.h"
#include "ulpgate/report.h"

namespace ulpgate {

// A heat map with a row for each role and a column for each layer. Stages are added in the model's order.
class StageMap {
 public:
  StageMap(std::string title, std::string unit, std::string alarm)
      : map_{std::move(title), {"layer"}, {"stage"}, std::move(unit), std::move(alarm)} {}

  void add(const std::string& role, Index layer, double value, std::string label, bool is_alarm,
           bool is_marked) {
    std::vector<std::string>& roles = map_.y.categories;
    if (layer == kNoLayer && last_layer_ == 0 && rows_before_layers_ == std::ssize(roles))
      ++rows_before_layers_;
    if (layer > last_layer_) last_row_ = rows_before_layers_ - 1;
    auto row = std::find(roles.begin(), roles.end(), role);
    if (row == roles.end()) {
      // A role that the first layer lacks goes after the one that came before it.
      row = roles.insert(roles.begin() + (last_row_ + 1), role);
      for (HeatMap::Cell& cell : map_.cells) cell.row += cell.row > last_row_ ? 1 : 0;
    }
    last_row_ = row - roles.begin();
    last_layer_ = std::max(last_layer_, layer);
    map_.cells.push_back({last_layer_, last_row_, value, std::move(label), is_alarm, is_marked});
  }

  // Stages outside the layers stand in the first column or the last.
  HeatMap finish() {
    for (Index layer = 0; layer <= last_layer_; ++layer) map_.x.categories.push_back(std::to_string(layer));
    return std::move(map_);
  }

 private:
  HeatMap map_;
  Index rows_before_layers_ = 0;
  Index last_row_ = -1;
  Index last_layer_ = 0;
};

}  // namespace ulpgate
