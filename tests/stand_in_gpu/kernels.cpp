// Kernel launches. Most kernels do nothing; the few that tests or torch's own logic depend on are known by name.
#include <cstring>
#include <string_view>
#include <unordered_map>

#include "allocations.h"
#include "calls.h"
#include "device.h"
#include "streams.h"

namespace {

// Copies what it needs of a kernel's arguments, which last only as long as the call, and returns the work.
using Kernel = Task (*)(void** arguments);

struct LaunchConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// Libraries register their kernels as they load, which may be before this one's globals are constructed.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

std::mutex kernel_names_lock;
thread_local LaunchConfiguration next_launch;

template <class Type>
const Type& argument(void** arguments, int index) {
  return *static_cast<const Type*>(arguments[index]);
}

// torch.cuda._sleep(cycles).
Task sleep_kernel(void** arguments) {
  std::chrono::duration<double, std::milli> time(static_cast<double>(argument<int64_t>(arguments, 0)) / CLOCK_KHZ);
  return [time] { std::this_thread::sleep_for(time); };
}

// torch's elementwise kernels for contiguous tensors take a count, a functor, and the tensors with the output first.
template <class Value>
Task fill_kernel(void** arguments) {
  int count = argument<int>(arguments, 0);
  Value value = argument<Value>(arguments, 1);
  Value* output = argument<Value*>(arguments, 2);
  return [=] {
    if (memory_type(output) == cudaMemoryTypeUnregistered) {
      sticky_error = cudaErrorIllegalAddress;
    } else {
      std::fill_n(output, count, value);
    }
  };
}

// Object collectives find the largest pickle by comparing sizes on the GPU.
Task compare_kernel(void** arguments) {
  struct Tensors {
    bool* output;
    const int64_t* left;
    const int64_t* right;
  };
  int count = argument<int>(arguments, 0);
  int comparison = argument<int>(arguments, 1);
  Tensors tensors = argument<Tensors>(arguments, 2);
  return [=] {
    for (int index = 0; index < count; index++) {
      int64_t left = tensors.left[index];
      int64_t right = tensors.right[index];
      bool results[] = {left >= right, left > right, left <= right, left < right};  // In the order of torch's OpType.
      tensors.output[index] = results[comparison];
    }
  };
}

// By a part of the mangled name.
constexpr std::pair<std::string_view, Kernel> ELEMENTWISE_KERNELS[] = {
    {"FillFunctorIbE", fill_kernel<bool>},    {"FillFunctorIhE", fill_kernel<uint8_t>},
    {"FillFunctorIiE", fill_kernel<int32_t>}, {"FillFunctorIlE", fill_kernel<int64_t>},
    {"FillFunctorIfE", fill_kernel<float>},   {"FillFunctorIdE", fill_kernel<double>},
    {"CompareFunctorIlE", compare_kernel},
};

Task work_of(const void* function, void** arguments) {
  std::lock_guard held(kernel_names_lock);
  auto found = kernel_names().find(function);
  if (found == kernel_names().end()) return nullptr;
  auto named = [name = std::string_view(found->second)](std::string_view part) { return name.find(part) != name.npos; };
  if (named("spin_kernel")) return sleep_kernel(arguments);
  bool contiguous = named("vectorized_elementwise_kernel") || named("unrolled_elementwise_kernel");
  if (!contiguous || named("WithCast") || named("compare_scalar")) return nullptr;
  for (auto [part, kernel] : ELEMENTWISE_KERNELS) {
    if (named(part)) return kernel(arguments);
  }
  return nullptr;
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return in_context([&] { return enqueue(stream, work_of(function, arguments)); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

// The build makes every other cuBLAS call succeed without doing anything. This one must also find an algorithm.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

// The rest is what nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  std::lock_guard held(kernel_names_lock);
  kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
