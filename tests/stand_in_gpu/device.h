// The figures of the pretended GPU that more than one file needs.
#pragma once

#include <cstddef>

constexpr int CLOCK_KHZ = 2'000'000;
constexpr size_t MEMORY_BYTES = size_t{80} << 30;
