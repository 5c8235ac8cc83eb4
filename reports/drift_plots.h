#pragma once

#include "conformance/results/drift.h"
#include "conformance/results/export_comparison.h"

namespace ulpgate {

// A run's added errors, pooled over the layers, in the order of the roles.
std::vector<std::pair<std::string, ErrorStats>> pool_added_errors_by_role(const Drift& drift,
                                                                          const DriftRun& run);

Plot plot_error_by_layer(const Drift& drift);
Plot plot_error_by_position(const Drift& drift);
Plot plot_kl_distribution(const Drift& drift);
// Its axes, and one curve.
Plot make_kl_plot();
Series make_kl_series(const std::string& name, const KlDistribution& distribution);
Plot plot_ulp_histogram(const Drift& drift);
HeatMap map_added_errors(const Drift& drift, const DriftRun& run);
HeatMap map_headroom(const Ranges& ranges, const std::string& label);

}  // namespace ulpgate
