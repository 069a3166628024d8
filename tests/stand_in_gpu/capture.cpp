// Stream capture, by the rules in the documentation of cudaStreamBeginCapture and cudaThreadExchangeStreamCaptureMode.
#include "capture.h"

#include <utility>

#include "calls.h"

namespace {

auto& captures_lock = *new std::recursive_mutex;
auto& open_captures = *new std::vector<std::shared_ptr<Capture>>;
std::atomic<unsigned long long> captures_begun{0};
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace

Capture::Capture(cudaStream_t origin, cudaStreamCaptureMode mode)
    : id(++captures_begun), origin_(stream_of(origin)), mode_(mode), streams_{{origin_, {}}} {}

cudaError_t Capture::add(cudaStream_t stream, Launch node) {
  std::lock_guard held(captures_lock);
  if (status_ != cudaStreamCaptureStatusActive) return cudaErrorStreamCaptureInvalidated;
  graph->nodes.push_back(std::move(node));
  streams_[stream_of(stream)][stream_of(stream)]++;
  return cudaSuccess;
}

cudaError_t Capture::join(cudaStream_t stream, const Dependencies& dependencies) {
  std::lock_guard held(captures_lock);
  if (auto other = capture_of(stream); other && other.get() != this) return invalidate(cudaErrorStreamCaptureMerge);
  Dependencies& known = streams_[stream_of(stream)];
  for (auto [source, count] : dependencies) known[source] = std::max(known[source], count);
  return error();
}

Dependencies Capture::dependencies_of(cudaStream_t stream) {
  std::lock_guard held(captures_lock);
  return streams_[stream_of(stream)];
}

bool Capture::includes(cudaStream_t stream) const {
  return streams_.count(stream_of(stream));
}

bool Capture::forbids(cudaStreamCaptureMode thread_mode) const {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (thread_ == std::this_thread::get_id()) return mode_ != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && mode_ == cudaStreamCaptureModeGlobal;
}

cudaError_t Capture::invalidate(cudaError_t cause) {
  auto active = cudaStreamCaptureStatusActive;
  status_.compare_exchange_strong(active, cudaStreamCaptureStatusInvalidated);
  return cause;
}

cudaError_t Capture::end(cudaStream_t stream) {
  if (stream_of(stream) != origin_) return invalidate(cudaErrorStreamCaptureUnmatched);
  cudaError_t result = error();
  status_ = cudaStreamCaptureStatusNone;
  if (result) return result;
  for (auto& [member, dependencies] : streams_) {
    if (streams_[origin_][member] < dependencies[member]) return cudaErrorStreamCaptureUnjoined;
  }
  return cudaSuccess;
}

cudaError_t Capture::error() const {
  return status_ == cudaStreamCaptureStatusInvalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaStreamCaptureStatus Capture::status() const {
  return status_;
}

std::shared_ptr<Capture> capture_of(cudaStream_t stream) {
  std::lock_guard held(captures_lock);
  for (auto& capture : open_captures) {
    if (capture->includes(stream)) return capture;
  }
  return nullptr;
}

cudaError_t check_unsafe_call() {
  std::lock_guard held(captures_lock);
  cudaError_t result = cudaSuccess;
  for (auto& capture : open_captures) {
    if (capture->forbids(thread_capture_mode)) result = capture->invalidate(cudaErrorStreamCaptureUnsupported);
  }
  return result;
}

cudaError_t invalidate_all_captures() {
  std::lock_guard held(captures_lock);
  for (auto& capture : open_captures) capture->invalidate(cudaErrorStreamCaptureUnsupported);
  return open_captures.empty() ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

static std::atomic<unsigned> devices_of_mode_changes{0};  // One bit for each device.

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  count_call();
  std::swap(*mode, thread_capture_mode);
  int device = 0;
  cudaGetDevice(&device);
  devices_of_mode_changes |= 1u << device;
  return cudaSuccess;
}

// For tests. In real CUDA, changing the mode creates a context on the calling thread's device.
unsigned stand_in_gpu_devices_of_mode_changes() {
  return devices_of_mode_changes;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return in_context([&] {
    std::lock_guard held(captures_lock);
    if (!stream || stream == cudaStreamLegacy) return cudaErrorStreamCaptureUnsupported;
    if (capture_of(stream)) return cudaErrorIllegalState;
    open_captures.push_back(std::make_shared<Capture>(stream, mode));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return in_context([&] {
    std::lock_guard held(captures_lock);
    auto capture = capture_of(stream);
    if (!capture) return cudaErrorIllegalState;
    cudaError_t result = capture->end(stream);
    *graph = result ? nullptr : reinterpret_cast<cudaGraph_t>(capture->graph);
    if (capture->status() == cudaStreamCaptureStatusNone) {
      open_captures.erase(std::find(open_captures.begin(), open_captures.end(), capture));
    }
    return result;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependency_count) {
  return in_context([&] {
    auto capture = capture_of(stream);
    *status = capture ? capture->status() : cudaStreamCaptureStatusNone;
    if (capture && id) *id = capture->id;
    if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
    if (dependencies) *dependencies = nullptr;
    if (dependency_count) *dependency_count = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

}  // extern "C"
