// Which devices there are, and what they say of themselves. All of them share the process's one set of streams.
#include "device.h"

#include <dlfcn.h>

#include <cstring>

#include "calls.h"

namespace {

constexpr int DEVICES = 8;
thread_local int current_device = 0;

// These calls need no context, so they go on working after a sticky error.
template <class Value>
cudaError_t answer(Value* result, Value value) {
  count_call();
  *result = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, DEVICES);
}

cudaError_t cudaGetDevice(int* device) {
  return answer(device, current_device);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return remember(cudaErrorInvalidDevice);
  return answer(&current_device, device);
}

cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, attribute == cudaDevAttrClockRate ? CLOCK_KHZ : 0);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return answer(can, 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int device) {
  cudaDeviceProp properties{};
  strcpy(properties.name, "Stand-in GPU");
  properties.uuid.bytes[0] = device + 1;
  properties.major = 9;
  properties.totalGlobalMem = MEMORY_BYTES;
  properties.multiProcessorCount = 132;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties.maxGridSize[axis] = 65535;
    properties.maxThreadsDim[axis] = 1024;
  }
  return answer(result, properties);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* found = dlsym(self, name);
  if (status) *status = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return answer(function, found);
}

// The driver's calls. torch finds them by opening libcuda.so.1, which is why the library has that name.

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

int cuCtxGetCurrent(void** context) {
  static char only_context;
  return answer<void*>(context, &only_context);
}

}  // extern "C"
