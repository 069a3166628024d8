// Each function reads one kernel's arguments, as laid out in ATen/native/cuda, and returns its work.
#include "torch_kernels.h"

#include <numeric>

#include "allocations.h"
#include "calls.h"
#include "device.h"

namespace {

template <class Type>
const Type& argument(void** arguments, int index) {
  return *static_cast<const Type*>(arguments[index]);
}

template <class Output, class Input>
struct BinaryTensors {
  Output* output;
  const Input* left;
  const Input* right;
};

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

// A pipeline's stages multiply their votes on how to infer shapes.
Task multiply_kernel(void** arguments) {
  int count = argument<int>(arguments, 0);
  auto tensors = argument<BinaryTensors<int32_t, int32_t>>(arguments, 2);
  return [=] { std::transform(tensors.left, tensors.left + count, tensors.right, tensors.output, std::multiplies()); };
}

// The rest is the arithmetic that object collectives do on the sizes of their pickles.

// A tensor plus a multiple of another.
Task add_kernel(void** arguments) {
  int count = argument<int>(arguments, 0);
  int64_t alpha = argument<int64_t>(arguments, 1);
  auto tensors = argument<BinaryTensors<int64_t, int64_t>>(arguments, 2);
  auto add = [alpha](int64_t left, int64_t right) { return left + alpha * right; };
  return [=] { std::transform(tensors.left, tensors.left + count, tensors.right, tensors.output, add); };
}

// A tensor plus a multiple of a number.
Task add_number_kernel(void** arguments) {
  int count = argument<int>(arguments, 0);
  auto [number, alpha] = argument<std::pair<int64_t, int64_t>>(arguments, 1);
  auto tensors = argument<std::pair<int64_t*, const int64_t*>>(arguments, 2);
  auto add = [term = alpha * number](int64_t value) { return value + term; };
  return [=] { std::transform(tensors.second, tensors.second + count, tensors.first, add); };
}

Task compare_kernel(void** arguments) {
  int count = argument<int>(arguments, 0);
  int comparison = argument<int>(arguments, 1);
  auto tensors = argument<BinaryTensors<bool, int64_t>>(arguments, 2);
  return [=] {
    for (int index = 0; index < count; index++) {
      int64_t left = tensors.left[index];
      int64_t right = tensors.right[index];
      bool results[] = {left >= right, left > right, left <= right, left < right};  // In the order of torch's OpType.
      tensors.output[index] = results[comparison];
    }
  };
}

// Only for the whole of a contiguous tensor. The struct is the start of ReduceOp in ATen/native/cuda/Reduce.cuh.
Task reduce_kernel(void** arguments, int64_t (*combine)(int64_t, int64_t)) {
  struct Reduction {
    char functor[8];
    int64_t identity;
    int element_bytes;
    int inputs;
    int outputs;
    char rest_of_configuration[52];
    char offset_calculators[404 + 504];
    const int64_t* input;
    int64_t* output;
  };
  Reduction reduction = argument<Reduction>(arguments, 0);
  // Another torch may lay it out differently.
  bool understood = reduction.element_bytes == sizeof(int64_t) && memory_type(reduction.input) &&
                    memory_type(reduction.output);
  if (!understood || reduction.outputs != 1) return nullptr;
  return [=] {
    const int64_t* end = reduction.input + reduction.inputs;
    *reduction.output = std::accumulate(reduction.input, end, reduction.identity, combine);
  };
}

// Lists of objects are sent as their sizes and their pickles, each joined by torch.cat. The grid has a row for each
// input, and the struct is the start of CatArrInputTensorMetadata in Shape.cu.
template <class Value>
Task cat_kernel(dim3 grid, void** arguments) {
  constexpr int BATCH = 128;
  struct Inputs {
    const Value* data[BATCH];
    unsigned offset[BATCH];
    unsigned length[BATCH];
  };
  Value* output = argument<Value*>(arguments, 0);
  Inputs inputs = argument<Inputs>(arguments, 1);
  return [=] {
    for (unsigned index = 0; index < grid.y; index++) {
      std::copy_n(inputs.data[index], inputs.length[index], output + inputs.offset[index]);
    }
  };
}

}  // namespace

Task kernel_task(std::string_view name, dim3 grid, void** arguments) {
  auto named = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (named("spin_kernel")) return sleep_kernel(arguments);
  if (named("ReduceOpIl")) {
    if (named("MaxNanFunctorIlE")) return reduce_kernel(arguments, [](auto a, auto b) { return std::max(a, b); });
    if (named("11sum_functorIlllE")) return reduce_kernel(arguments, [](auto a, auto b) { return a + b; });
  }
  if (named("CatArrayBatchedCopy")) {
    // The template's arguments are an element's bytes, the index type, one dimension, and the batch.
    if (named("OpaqueTypeILj1EEEjLi1ELi128E")) return cat_kernel<uint8_t>(grid, arguments);
    if (named("OpaqueTypeILj8EEEjLi1ELi128E")) return cat_kernel<int64_t>(grid, arguments);
  }
  bool contiguous = named("vectorized_elementwise_kernel") || named("unrolled_elementwise_kernel");
  if (!contiguous || named("WithCast")) return nullptr;
  if (named("FillFunctorIbE")) return fill_kernel<bool>(arguments);
  if (named("FillFunctorIhE")) return fill_kernel<uint8_t>(arguments);
  if (named("FillFunctorIiE")) return fill_kernel<int32_t>(arguments);
  if (named("FillFunctorIlE")) return fill_kernel<int64_t>(arguments);
  if (named("FillFunctorIN3c104HalfE") || named("FillFunctorIN3c108BFloat16E")) return fill_kernel<uint16_t>(arguments);
  if (named("FillFunctorIfE")) return fill_kernel<float>(arguments);
  if (named("FillFunctorIdE")) return fill_kernel<double>(arguments);
  if (named("BinaryFunctorIiii") && named("MulFunctorIiE")) return multiply_kernel(arguments);
  if (named("CUDAFunctor_addIlE")) return add_kernel(arguments);
  if (named("CUDAFunctorOnSelf_addIlE")) return add_number_kernel(arguments);
  if (named("CompareFunctorIlE") && !named("compare_scalar")) return compare_kernel(arguments);
  return nullptr;
}
