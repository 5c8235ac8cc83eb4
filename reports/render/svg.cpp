#include "reports/render/svg.h"

#include <array>
#include <cmath>

#include "core/text.h"
#include "reports/wording.h"

namespace ulpgate {
namespace {

// Okabe and Ito's colours come first. They and the viridis scale stay distinct with colour blindness.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
                                 "#000000", "#8c6d31", "#7b4173", "#8894a0", "#b5bd00", "#00496f"};
constexpr std::array<std::array<double, 3>, 5> kViridis = {
    {{253, 231, 37}, {94, 201, 98}, {33, 145, 140}, {59, 82, 139}, {68, 1, 84}}};
constexpr const char* kAlarm = "#d55e00";

std::string text_at(double x, double y, std::string_view anchor, std::string_view words,
                    bool upright = false) {
  return format_text(R"svg(<text transform="translate({:.1f} {:.1f}){}" text-anchor="{}">{}</text>)svg", x, y,
                     upright ? " rotate(-90)" : "", anchor, escape_markup(words));
}

std::string box(double x, double y, double width, double height, std::string_view fill,
                std::string_view tooltip = "") {
  return format_text(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}">{}</rect>)", x,
                     y, width, height, fill,
                     tooltip.empty() ? "" : "<title>" + escape_markup(tooltip) + "</title>");
}

std::string framed(double width, double height, std::string_view title, const std::string& contents) {
  return format_text(R"(<svg viewBox="0 0 {:.0f} {:.0f}" role="img" aria-label="{}">{}</svg>)", width, height,
                     escape_markup(title), contents);
}

// Maps an axis's values to pixels.
class Scale {
 public:
  Scale(const Axis& axis, const std::vector<double>& values, double first_pixel, double last_pixel)
      : axis_(axis), first_pixel_(first_pixel), last_pixel_(last_pixel) {
    for (const double value : values) {
      if (!shows(value)) continue;
      low_ = std::min(low_, warped(value));
      high_ = std::max(high_, warped(value));
    }
    if (low_ > high_) low_ = high_ = 0;
    if (!axis.categories.empty()) {
      low_ = -0.5;
      high_ = static_cast<double>(axis.categories.size()) - 0.5;
      return;
    }
    // About five round steps, which are whole decades on a logarithmic axis.
    const double rough = high_ > low_ ? (high_ - low_) / 6 : 1;
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    step_ = decade * (rough <= decade ? 1 : rough <= 2 * decade ? 2 : rough <= 5 * decade ? 5 : 10);
    const bool all_whole =
        std::all_of(values.begin(), values.end(), [](double value) { return value == std::floor(value); });
    if (axis.logarithmic || all_whole) step_ = std::max(1.0, step_);
    low_ = std::floor(low_ / step_) * step_;
    high_ = std::max(low_ + step_, std::ceil(high_ / step_) * step_);
  }

  [[nodiscard]] bool shows(double value) const { return std::isfinite(warped(value)); }
  [[nodiscard]] double operator()(double value) const { return pixel(warped(value)); }

  [[nodiscard]] std::vector<std::pair<double, std::string>> ticks() const {
    std::vector<std::pair<double, std::string>> list;
    list.reserve(axis_.categories.size());
    for (const std::string& name : axis_.categories)
      list.emplace_back(pixel(static_cast<double>(list.size())), name);
    for (int i = 0; axis_.categories.empty() && i <= std::lround((high_ - low_) / step_); ++i) {
      const double at = std::round(low_ / step_ + i) * step_ + 0.0;
      list.emplace_back(pixel(at), format_text("{:g}", axis_.logarithmic ? std::pow(10, at) : at));
    }
    return list;
  }

 private:
  [[nodiscard]] double warped(double value) const { return axis_.logarithmic ? std::log10(value) : value; }
  [[nodiscard]] double pixel(double at) const {
    return first_pixel_ + (last_pixel_ - first_pixel_) * (at - low_) / (high_ - low_);
  }

  const Axis& axis_;
  double first_pixel_;
  double last_pixel_;
  double low_ = kInfinity;
  double high_ = -kInfinity;
  double step_ = 1;
};

// `slot` of `slots` places a bar among those of other series.
std::string series_svg(const Series& series, const Scale& x, const Scale& y, double floor, const char* colour,
                       double slot, double slots) {
  std::string svg;
  std::string path;
  bool is_joined = false;
  for (std::size_t i = 0; i < series.x.size(); ++i) {
    const bool is_shown = x.shows(series.x[i]) && y.shows(series.y[i]);
    const double px = x(series.x[i]);
    const double py = y(series.y[i]);
    if (is_shown && series.mark == Series::Mark::bars) {
      const double width = 0.8 * (x(1) - x(0)) / slots;
      svg += box(px + (slot - slots / 2) * width, py, width, floor - py, colour, format_number(series.y[i]));
    } else if (is_shown) {
      // A step of no length draws a dot, so that a lone value shows.
      path += is_joined ? format_text("L{:.1f} {:.1f}", px, py) : format_text("M{:.1f} {:.1f}h0", px, py);
    }
    is_joined = is_shown;
  }
  if (path.empty()) return svg;
  return format_text(
      R"(<path d="{}" fill="none" stroke="{}" stroke-width="{}" stroke-linecap="round" stroke-linejoin="round"{}/>)",
      path, colour, path.find('L') == std::string::npos ? 7 : 2,
      series.mark == Series::Mark::dashes ? R"( stroke-dasharray="5 5")" : "");
}

std::string viridis(double fraction) {
  const double at = std::clamp(fraction, 0.0, 1.0) * (kViridis.size() - 1);
  const auto below = std::min(static_cast<std::size_t>(at), kViridis.size() - 2);
  const auto channel = [&](int i) {
    return std::lround(
        std::lerp(kViridis[below][i], kViridis[below + 1][i], at - static_cast<double>(below)));
  };
  return format_text("#{:02x}{:02x}{:02x}", channel(0), channel(1), channel(2));
}

}  // namespace

std::string to_svg(const Plot& plot, Palette& palette) {
  const auto get_colour = [&](const Series& series) {
    if (!std::ranges::contains(palette, series.name)) palette.push_back(series.name);
    return kColours[(std::ranges::find(palette, series.name) - palette.begin()) % kColours.size()];
  };
  constexpr double kWidth = 530;
  constexpr double kLeft = 66;
  constexpr double kRight = kWidth - 18;
  std::string svg;
  double top = 14;
  double legend_x = kLeft;
  std::vector<double> xs;
  std::vector<double> ys;
  for (const Series& series : plot.series) {
    xs.insert(xs.end(), series.x.begin(), series.x.end());
    ys.insert(ys.end(), series.y.begin(), series.y.end());
    if (series.mark == Series::Mark::bars) ys.push_back(0);
    const double width = 30 + 6.6 * static_cast<double>(series.name.size());
    if (legend_x + width > kWidth && legend_x > kLeft) {
      legend_x = kLeft;
      top += 16;
    }
    svg +=
        box(legend_x, top - 7, 12, 5, get_colour(series)) + text_at(legend_x + 16, top, "start", series.name);
    legend_x += width;
  }
  top += 14;
  const double bottom = top + 220;
  const Scale x(plot.x, xs, kLeft, kRight);
  const Scale y(plot.y, ys, bottom, top);
  for (const auto& [pixel, label] : y.ticks())
    svg += box(kLeft, pixel, kRight - kLeft, 1, "#e3e8ed") + text_at(kLeft - 6, pixel + 4, "end", label);
  for (const auto& [pixel, label] : x.ticks())
    svg += box(pixel, bottom, 1, 4, "#8894a0") + text_at(pixel, bottom + 17, "middle", label);
  svg += text_at((kLeft + kRight) / 2, bottom + 36, "middle", plot.x.label) +
         text_at(12, (top + bottom) / 2, "middle", plot.y.label, true);
  for (std::size_t i = plot.series.size(); i-- > 0;) {  // the first on top
    svg += series_svg(plot.series[i], x, y, bottom, get_colour(plot.series[i]), static_cast<double>(i),
                      static_cast<double>(plot.series.size()));
  }
  return framed(kWidth, bottom + 44, plot.title, svg);
}

std::string to_svg(const HeatMap& map) {
  constexpr double kWidth = 1090;
  constexpr double kLeft = 140;
  constexpr double kTop = 34;
  constexpr double kRowHeight = 14;
  const auto columns = static_cast<double>(map.x.categories.size());
  const double width = std::min(150.0, (kWidth - kLeft) / columns);
  const double bottom = kTop + kRowHeight * static_cast<double>(map.y.categories.size());
  double low = kInfinity;
  double high = -kInfinity;
  for (const HeatMap::Cell& cell : map.cells) {
    if (cell.is_alarm || !std::isfinite(cell.value)) continue;
    low = std::min(low, std::floor(cell.value));
    high = std::max(high, std::floor(cell.value) + 1);
  }

  const auto get_colour = [&](double fraction) {
    return viridis(map.is_low_worse ? 1 - fraction : fraction);
  };
  std::string svg = text_at(kLeft - 16, 16, "end", map.unit) +
                    text_at(kLeft + 18, 16, "end", low < high ? format_number(low) : "");
  for (int i = 0; i < 32; ++i) svg += box(kLeft + 24 + 5 * i, 6, 5.5, 12, get_colour(i / 31.0));
  svg += text_at(kLeft + 190, 16, "start", low < high ? format_number(high) : "");
  if (std::any_of(map.cells.begin(), map.cells.end(), std::mem_fn(&HeatMap::Cell::is_alarm))) {
    svg += box(kLeft + 240, 6, 14, 12, kAlarm) +
           text_at(kLeft + 260, 16, "start", map.alarm + "; a cross marks the first");
  }
  for (const HeatMap::Cell& cell : map.cells) {
    const double x = kLeft + width * static_cast<double>(cell.column);
    const double y = kTop + kRowHeight * static_cast<double>(cell.row);
    svg += box(x, y, width * 0.94, kRowHeight - 1,
               cell.is_alarm ? kAlarm
                             : get_colour(std::isfinite(cell.value) ? (cell.value - low) / (high - low) : 1),
               cell.label);
    if (cell.is_marked)
      svg += format_text(R"(<path d="M{:.1f} {:.1f}l9 9m0 -9l-9 9" stroke="#000" stroke-width="2.5"/>)",
                         x + width / 2 - 5, y + 2);
  }
  for (std::size_t r = 0; r < map.y.categories.size(); ++r)
    svg += text_at(kLeft - 6, kTop + kRowHeight * static_cast<double>(r) + 11, "end", map.y.categories[r]);
  const auto every = static_cast<std::size_t>(std::ceil(26 / width));
  for (std::size_t c = 0; c < map.x.categories.size(); c += every) {
    svg +=
        text_at(kLeft + width * (static_cast<double>(c) + 0.5), bottom + 14, "middle", map.x.categories[c]);
  }
  svg += text_at(kLeft + width * columns / 2, bottom + 32, "middle", map.x.label) +
         text_at(12, (kTop + bottom) / 2, "middle", map.y.label, true);
  return framed(kWidth, bottom + 40, map.title, svg);
}

}  // namespace ulpgate
