// What every CUDA call shares: it is counted, it fails once the context has failed, and its error is remembered.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

// Set by a kernel that faults, and never cleared.
inline std::atomic<cudaError_t> sticky_error{cudaSuccess};

void count_call();

// Counts a call that waits for the GPU, even if the GPU has nothing left to do.
void count_wait();

// Keeps an error for this thread's next cudaGetLastError, and returns it.
cudaError_t remember(cudaError_t result);

// Runs the body of a call that needs a working context.
template <class Body>
cudaError_t in_context(Body body) {
  count_call();
  return remember(sticky_error ? sticky_error.load() : body());
}
