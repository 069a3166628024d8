// Each thread's counts of CUDA calls and of waits, and its last error.
#include "calls.h"

#include <unistd.h>

namespace {

// Indexed by thread id, up to the largest that Linux gives. Unlike a map, this needs no lock for a fork to inherit.
std::atomic<unsigned> call_counts[1 << 22];
std::atomic<unsigned> wait_counts[1 << 22];
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

void count_call() {
  call_counts[gettid()]++;
}

void count_wait() {
  wait_counts[gettid()]++;
}

cudaError_t remember(cudaError_t result) {
  if (result != cudaSuccess && result != cudaErrorNotReady) last_error = result;
  return result;
}

extern "C" {

// For tests, which call these two through ctypes.
unsigned stand_in_gpu_calls(int thread_id) {
  return call_counts[thread_id];
}

unsigned stand_in_gpu_waits(int thread_id) {
  return wait_counts[thread_id];
}

cudaError_t cudaPeekAtLastError() {
  count_call();
  return last_error;
}

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

}  // extern "C"
