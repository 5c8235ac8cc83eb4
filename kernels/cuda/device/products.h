#pragma once

#include "kernels/cuda/device/dot.h"

// The kernels whose results are dot products. The device decides every one.
namespace ulpgate::cuda {

// An item is a result. Neighbouring teams share a row of the weight.
struct LinearDots {
  MatrixView x;
  MatrixView weight;
  MatrixView y;

  void compute(const Team& team, Index row, Index col) const {
    const double result = compute_dot(team, y.format, VectorView::along_row(x, row),
                                      VectorView::along_row(weight, col), x.cols);
    if (team.is_leader()) y.set(row, col, result);
  }
  void run(const Team& team, Index item) const { compute(team, item % y.rows, item / y.rows); }
};

// The results that RoundLevels listed. The host does not wait for their count, so an item is a share of them.
struct ListedDots {
  LinearDots dots;
  UndecidedList listed;
  Index share_count;

  void run(const Team& team, Index item) const {
    for (Index i = item, count = listed.get_count(); i < count; i += share_count)
      dots.compute(team, listed.get(i) / dots.y.cols, listed.get(i) % dots.y.cols);
  }
};

// An item is a score.
struct QueryKeyDots {
  MatrixView q;
  MatrixView k;
  MatrixView scores;
  HeadLayout layout;

  void run(const Team& team, Index item) const {
    const Index row = item / scores.cols;
    const Index col = item % scores.cols;
    const Index head = col / layout.key_count;
    const Index key = col % layout.key_count;
    const double score =
        layout.get_visible(row).contains(key)
            ? compute_dot(team, scores.format, VectorView::along_row(q, row, head * layout.head_size),
                          VectorView::along_row(k, key, layout.get_shared_column(k, head)), layout.head_size)
            : 0;
    if (team.is_leader()) scores.set(row, col, score);
  }
};

// An item is a result.
struct ContextDots {
  MatrixView probabilities;
  MatrixView v;
  MatrixView y;
  HeadLayout layout;

  void run(const Team& team, Index item) const {
    const Index row = item / y.cols;
    const Index col = item % y.cols;
    const Index head = col / layout.head_size;
    const Range visible = layout.get_visible(row);
    const double result = compute_dot(
        team, y.format, VectorView::along_row(probabilities, row, head * layout.key_count + visible.begin),
        VectorView::along_column(v, visible.begin,
                                 layout.get_shared_column(v, head) + col % layout.head_size),
        visible.size());
    if (team.is_leader()) y.set(row, col, result);
  }
};

// The wkv6 recurrence, whose state has fp32's own roundings. An item is a value channel of a head, which has
// a column of the state to itself. Each lane keeps to the same key channels, so the lanes share no memory.
struct RunRecurrence {
  MatrixView key;
  MatrixView value;
  MatrixView decay;
  MatrixView receptance;  // absent with the bonus and y, if only the state is requested
  MatrixView bonus;
  MatrixView initial_state;  // absent for +0
  MatrixView final_state;
  MatrixView y;
  MatrixView scratch;  // for each item in fp32: its column of the state, then what the receptance reads

  void run(const Team& team, Index item) const {
    const Index size = final_state.cols;
    const Index first = item - item % size;
    const auto for_each_channel = [&](const auto& body) {
      for (Index i = team.lane(); i < size; i += team.size()) body(i, first + i, scratch.at(item, i));
    };
    for_each_channel([&](Index, Index channel, std::byte* state) {
      store(state, initial_state.is_absent() ? 0.0F : load<float>(initial_state.at(channel, item - first)));
    });
    for (Index t = 0; t < key.rows; ++t) {
      const auto v = static_cast<float>(value.get(t, item));
      for_each_channel([&](Index i, Index channel, std::byte* state) {
        const float a = std::fmaf(static_cast<float>(key.get(t, channel)), v, 0.0F);  // an exact zero is +0
        const auto s = load<float>(state);
        if (!y.is_absent())
          store(scratch.at(item, size + i), static_cast<float>(bonus.get(0, channel)) * a + s);
        store(state, a + static_cast<float>(decay.get(t, channel)) * s);
      });
      if (y.is_absent()) continue;
      const double result = compute_dot(team, Format::fp32, VectorView::along_row(receptance, t, first),
                                        VectorView::along_row(scratch, item, size), size);
      if (team.is_leader()) y.set(t, item, result);
    }
    for_each_channel([&](Index, Index channel, const std::byte* state) {
      final_state.set(channel, item - first, load<float>(state));
    });
  }
};

}  // namespace ulpgate::cuda
