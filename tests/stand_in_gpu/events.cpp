// Events: points in a stream that the host or another stream can wait for.
#include <future>

#include "calls.h"
#include "capture.h"
#include "streams.h"

namespace {

// What an event was last recorded as. A wait keeps a copy, so recording the event again does not affect it.
struct Record {
  std::shared_future<Clock::time_point> reached;
  std::shared_ptr<Capture> capture;
  Dependencies dependencies;

  bool complete() const {
    return !reached.valid() || reached.wait_for(0s) == std::future_status::ready;
  }

  bool in_open_capture() const {
    return capture && capture->status() != cudaStreamCaptureStatusNone;
  }
};

class Event {
 public:
  Record get() {
    std::lock_guard held(lock_);
    return record_;
  }

  void set(Record record) {
    std::lock_guard held(lock_);
    record_ = std::move(record);
  }

 private:
  std::mutex lock_;
  Record record_;
};

// A handle is a shared pointer, since a graph may outlive the events that it records.
std::shared_ptr<Event>& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<std::shared_ptr<Event>*>(handle);
}

cudaError_t check_host_may_look(const Record& record) {
  if (record.in_open_capture()) return record.capture->invalidate(cudaErrorCapturedEvent);
  return check_unsafe_call();
}

}  // namespace

cudaError_t record_event(cudaEvent_t handle, cudaStream_t stream, unsigned flags) {
  auto event = event_of(handle);
  if (auto capture = capture_of(stream); capture && !(flags & cudaEventRecordExternal)) {
    event->set({{}, capture, capture->dependencies_of(stream)});
    return capture->error();
  }
  return launch(stream, [event]() -> Task {
    auto reached = std::make_shared<std::promise<Clock::time_point>>();
    event->set({reached->get_future(), nullptr, {}});
    return [reached] { reached->set_value(Clock::now()); };
  });
}

cudaError_t wait_for_event(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
  auto event = event_of(handle);
  Record record = event->get();
  if (record.in_open_capture()) return record.capture->join(stream, record.dependencies);
  if (auto capture = capture_of(stream); capture && !(flags & cudaEventWaitExternal)) {
    return record.complete() ? capture->error() : capture->invalidate(cudaErrorStreamCaptureIsolation);
  }
  return launch(stream, [event]() -> Task {
    Record latest = event->get();
    if (latest.complete()) return nullptr;
    return [latest] { latest.reached.wait(); };
  });
}

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return in_context([&] {
    *event = reinterpret_cast<cudaEvent_t>(new std::shared_ptr<Event>(new Event));
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return in_context([&] {
    delete &event_of(event);
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return in_context([&] { return record_event(event, stream, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return in_context([&] { return wait_for_event(stream, event, flags); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return in_context([&] {
    Record record = event_of(event)->get();
    if (auto error = check_host_may_look(record)) return error;
    return record.complete() ? sticky_error.load() : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context([&] {
    Record record = event_of(event)->get();
    if (auto error = check_host_may_look(record)) return error;
    count_wait();
    spin_until([&] { return record.complete() || sticky_error; });
    return sticky_error.load();
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return in_context([&] {
    Record first = event_of(start)->get();
    Record second = event_of(end)->get();
    if (!first.reached.valid() || !second.reached.valid()) return cudaErrorInvalidResourceHandle;
    if (!first.complete() || !second.complete()) return cudaErrorNotReady;
    // After a fault the streams drop their tasks, which leaves these events complete but without a time.
    if (sticky_error) return sticky_error.load();
    *ms = std::chrono::duration<float, std::milli>(second.reached.get() - first.reached.get()).count();
    return cudaSuccess;
  });
}

}  // extern "C"
