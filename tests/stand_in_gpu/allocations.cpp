// Allocating, copying and setting memory.
#include "allocations.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>

#include "calls.h"
#include "capture.h"
#include "device.h"
#include "streams.h"

namespace {

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
};

auto& allocations_lock = *new std::mutex;
auto& allocations = *new std::map<uintptr_t, Allocation>;

cudaError_t allocate(void** memory, size_t bytes, cudaMemoryType type) {
  if (auto error = check_unsafe_call()) return error;
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (bytes > MEMORY_BYTES) return cudaErrorMemoryAllocation;
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard held(allocations_lock);
  allocations[reinterpret_cast<uintptr_t>(mapped)] = {bytes, type};
  *memory = mapped;
  return cudaSuccess;
}

// Freeing waits for the whole device, which is why torch.cuda.empty_cache() can hang behind a collective.
cudaError_t release(void* memory) {
  if (auto error = check_unsafe_call()) return error;
  if (!memory) return cudaSuccess;
  if (auto error = synchronize_device()) return error;
  std::lock_guard held(allocations_lock);
  auto found = allocations.extract(reinterpret_cast<uintptr_t>(memory));
  if (!found) return cudaErrorInvalidValue;
  munmap(memory, found.mapped().bytes);
  return cudaSuccess;
}

// The caller may reuse pageable memory as soon as the call returns: a source is read now, and a target waited for.
cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  Task task = [=] { memmove(to, from, bytes); };
  if (memory_type(from) == cudaMemoryTypeUnregistered) {
    task = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      memcpy(to, staged.data(), staged.size());
    };
  }
  if (auto error = enqueue(stream, task)) return error;
  return memory_type(to) == cudaMemoryTypeUnregistered ? synchronize_stream(stream) : cudaSuccess;
}

}  // namespace

cudaMemoryType memory_type(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  std::lock_guard held(allocations_lock);
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return cudaMemoryTypeUnregistered;
  auto [start, allocation] = *std::prev(next);
  return address < start + allocation.bytes ? allocation.type : cudaMemoryTypeUnregistered;
}

extern "C" {

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return in_context([&] { return allocate(memory, bytes, cudaMemoryTypeDevice); });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return in_context([&] { return allocate(memory, bytes, cudaMemoryTypeHost); });
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, 0);
}

cudaError_t cudaFree(void* memory) {
  return in_context([&] { return release(memory); });
}

cudaError_t cudaFreeHost(void* memory) {
  return cudaFree(memory);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    *free = MEMORY_BYTES;
    *total = MEMORY_BYTES;
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = memory_type(pointer);
  return cudaGetDevice(&attributes->device);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return in_context([&] { return copy(to, from, bytes, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return in_context([&] {
    if (auto error = copy(to, from, bytes, nullptr)) return error;
    return synchronize_stream(nullptr);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return in_context([&] { return enqueue(stream, [=] { memset(to, value, bytes); }); });
}

}  // extern "C"
