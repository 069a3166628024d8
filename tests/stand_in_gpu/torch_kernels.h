// The few of torch's kernels that do something here: those that tests, or torch's own control flow, depend on.
#pragma once

#include <string_view>

#include "streams.h"

// Returns a kernel's work, given its mangled name, or an empty task. The arguments need not outlast the call.
Task kernel_task(std::string_view name, dim3 grid, void** arguments);
