#pragma once

#include "conformance/validate/inspection.h"

// Before they quantize, AWQ and SmoothQuant multiply each input channel of a matrix by a factor, and divide
// the tensor that produces that channel by it. The function stays the same, though neither tensor does.
namespace ulpgate {

// The tensors that such factors tie together, by the name of the most upstream one.
std::map<std::string, std::vector<std::string>> list_equalization_groups(const Inspection& exported);

// The source's tensors of one group, with the factors that the export's upstream tensors show moved as that
// would move them. Both checkpoints must have each, in a format and in the table's shape.
Tensors equalize_source(const Inspection& exported, const Tensors& source,
                        const std::vector<std::string>& group);

}  // namespace ulpgate
