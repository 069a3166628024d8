// Stream capture: work goes into a graph instead of running, and some calls are forbidden meanwhile.
#pragma once

#include <map>
#include <vector>

#include "streams.h"

struct Graph {
  // In the order of capture, which satisfies every dependency between the streams.
  std::vector<Launch> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

// For each stream, how many of its captured nodes come before some point.
using Dependencies = std::map<Stream*, size_t>;

class Capture {
 public:
  Capture(cudaStream_t origin, cudaStreamCaptureMode mode);

  cudaError_t add(cudaStream_t stream, Launch node);
  // Makes a stream wait for a captured event, which draws it into the capture.
  cudaError_t join(cudaStream_t stream, const Dependencies& dependencies);
  Dependencies dependencies_of(cudaStream_t stream);
  bool includes(cudaStream_t stream) const;
  // Whether an unsafe call is forbidden to the calling thread, which is in the given mode.
  bool forbids(cudaStreamCaptureMode thread_mode) const;
  // Returns the cause, for the offending call to return.
  cudaError_t invalidate(cudaError_t cause);
  cudaError_t end(cudaStream_t stream);
  cudaError_t error() const;
  cudaStreamCaptureStatus status() const;

  const unsigned long long id;
  Graph* const graph = new Graph;

 private:
  Stream* const origin_;
  const cudaStreamCaptureMode mode_;
  const std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<cudaStreamCaptureStatus> status_{cudaStreamCaptureStatusActive};
  std::map<Stream*, Dependencies> streams_;
};

// Null unless the stream is capturing.
std::shared_ptr<Capture> capture_of(cudaStream_t stream);

// For calls that CUDA counts as potentially unsafe. Invalidates the captures that forbid the call, and then fails.
cudaError_t check_unsafe_call();
cudaError_t invalidate_all_captures();
