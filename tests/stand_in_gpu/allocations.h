// Device memory is host memory, of which the stand-in keeps a list.
#pragma once

#include <cuda_runtime_api.h>

// Device memory, pinned host memory, or neither.
cudaMemoryType memory_type(const void* address);
