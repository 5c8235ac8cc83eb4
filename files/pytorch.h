#pragma once

#include "files/container.h"

namespace ulpgate {

// True for a ZIP archive, and for the format of torch.save before PyTorch 1.6.
bool is_pytorch_file(const MappedFile& file);

// What torch.save wrote. The tensors of a training checkpoint's state dict, or else of the outermost dict,
// keep their names; all others are auxiliary, and named by their path, such as "optimizer.state.0.exp_avg".
Container read_pytorch(const MappedFile& file, Problems& problems);

}  // namespace ulpgate
