// Streams and events. A stream is a thread that runs its tasks in order, while the calls that queue them return.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "waits.h"

using Task = std::function<void()>;

// Called on the host at each launch, which for a graph is each replay. Returns what the stream is to run.
using Launch = std::function<Task()>;

class Stream {
 public:
  // An empty task only takes a place in the queue. Spins while the queue is full.
  void push(Task task);
  void synchronize();
  bool idle() const;

 private:
  void run();

  std::mutex lock_;
  std::condition_variable queued_;
  std::deque<Task> tasks_;
  std::atomic<size_t> issued_{0};
  std::atomic<size_t> done_{0};
};

Stream* stream_of(cudaStream_t handle);

// These four go to the graph instead while the stream is capturing.
cudaError_t launch(cudaStream_t stream, Launch work);
cudaError_t enqueue(cudaStream_t stream, Task task);
cudaError_t record_event(cudaEvent_t event, cudaStream_t stream, unsigned flags = 0);
cudaError_t wait_for_event(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);

cudaError_t synchronize_stream(cudaStream_t stream);
cudaError_t synchronize_device();
