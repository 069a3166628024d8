// Streams: their threads, their launch queues, and waiting for them.
#include "streams.h"

#include <vector>

#include "calls.h"
#include "capture.h"

namespace {

constexpr size_t LAUNCH_QUEUE_LENGTH = 1024;

// Never destroyed, here and in the other files: threads still use such objects while the process exits.
auto& streams_lock = *new std::mutex;
auto& default_stream = *new Stream;
auto& all_streams = *new std::vector<Stream*>{&default_stream};

}  // namespace

void Stream::push(Task task) {
  if (!task && idle()) return;
  spin_until([&] { return issued_ < done_ + LAUNCH_QUEUE_LENGTH || sticky_error; });
  std::lock_guard held(lock_);
  // torch creates streams by the dozen and uses few, so the thread starts with the first task.
  if (issued_++ == 0) std::thread(&Stream::run, this).detach();
  tasks_.push_back(std::move(task));
  queued_.notify_one();
}

void Stream::synchronize() {
  size_t last = issued_;
  spin_until([&] { return done_ >= last || sticky_error; });
}

bool Stream::idle() const {
  return done_ == issued_;
}

void Stream::run() {
  for (;; done_++) {
    std::unique_lock held(lock_);
    queued_.wait(held, [&] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    held.unlock();
    if (task && !sticky_error) task();
  }
}

Stream* stream_of(cudaStream_t handle) {
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) return &default_stream;
  return reinterpret_cast<Stream*>(handle);
}

cudaError_t launch(cudaStream_t stream, Launch work) {
  if (auto capture = capture_of(stream)) return capture->add(stream, std::move(work));
  stream_of(stream)->push(work());
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, Task task) {
  return launch(stream, [task = std::move(task)] { return task; });
}

cudaError_t synchronize_stream(cudaStream_t stream) {
  if (auto capture = capture_of(stream)) return capture->invalidate(cudaErrorStreamCaptureUnsupported);
  if (auto error = check_unsafe_call()) return error;
  count_wait();
  stream_of(stream)->synchronize();
  return sticky_error;
}

cudaError_t synchronize_device() {
  count_wait();
  std::unique_lock held(streams_lock);
  auto streams = all_streams;
  held.unlock();
  for (Stream* stream : streams) stream->synchronize();
  return sticky_error;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return in_context([&] {
    *least = 0;
    *greatest = -3;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return in_context([&] {
    std::lock_guard held(streams_lock);
    *stream = reinterpret_cast<cudaStream_t>(all_streams.emplace_back(new Stream));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

// The stream stays, since its queued work must still run.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return in_context([] { return cudaSuccess; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return in_context([&] {
    if (auto capture = capture_of(stream)) return capture->invalidate(cudaErrorStreamCaptureUnsupported);
    if (auto error = check_unsafe_call()) return error;
    return stream_of(stream)->idle() ? sticky_error.load() : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([&] { return synchronize_stream(stream); });
}

cudaError_t cudaDeviceSynchronize() {
  return in_context([] {
    // This would wait for the capturing streams too, so no capture mode allows it.
    if (auto error = invalidate_all_captures()) return error;
    return synchronize_device();
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return in_context([&] { return enqueue(stream, [=] { function(argument); }); });
}

}  // extern "C"
