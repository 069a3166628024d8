// Groups of operations, which progress together, and the proxy thread that spins while any is open.
#include "nccl_groups.h"

#include <cstring>
#include <utility>

#include "calls.h"
#include "capture.h"
#include "streams.h"

namespace {

using Group = std::vector<Operation>;

thread_local int group_depth = 0;
thread_local Group grouped;

// Across nodes, NCCL's proxy thread polls the network from an operation's launch until its end.
class Proxy {
 public:
  void open() {
    std::lock_guard held(lock_);
    if (!std::exchange(started_, true) && enabled()) std::thread(&Proxy::run, this).detach();
    open_++;
    opened_.notify_one();
  }

  void close() {
    open_--;
  }

 private:
  static bool enabled() {
    const char* setting = getenv("STAND_IN_GPU_PROXY");
    return !setting || strcmp(setting, "0") != 0;
  }

  void run() {
    for (;;) {
      std::unique_lock held(lock_);
      opened_.wait(held, [&] { return open_ > 0; });
      held.unlock();
      spin_until([&] { return open_ == 0; });
    }
  }

  std::mutex lock_;
  std::condition_variable opened_;
  std::atomic<int> open_{0};
  bool started_ = false;
};

auto& proxy = *new Proxy;

bool any_aborted(const Group& group) {
  return std::any_of(group.begin(), group.end(), [](auto& operation) { return operation.comm->aborted.load(); });
}

// Advances every step at each look, since a peer may be waiting for any of them.
bool advance_all(std::vector<Condition>& steps) {
  steps.erase(std::remove_if(steps.begin(), steps.end(), [](auto& step) { return step(); }), steps.end());
  return steps.empty();
}

void connect_group(const Group& group) {
  std::vector<Condition> steps;
  for (auto& operation : group) {
    if (operation.connect) steps.push_back(operation.connect());
  }
  spin_until([&] { return advance_all(steps) || any_aborted(group); });
}

Task open_group(const Group& group) {
  proxy.open();
  for (auto& operation : group) operation.comm->open_operations++;
  return [group] {
    if (!any_aborted(group)) {
      std::vector<Condition> steps;
      for (auto& operation : group) steps.push_back(operation.start());
      sleep_until([&] { return sticky_error || any_aborted(group) || advance_all(steps); });
    }
    for (auto& operation : group) operation.comm->open_operations--;
    proxy.close();
  };
}

// A group is one kernel on its first stream. It follows its other streams' work and its communicators' earlier
// kernels, and they follow it. A graph needs none of that ordering, since it replays its nodes one by one.
cudaError_t launch_group(const Group& group) {
  cudaStream_t first = group.front().stream;
  Launch kernel = [group] { return open_group(group); };
  if (capture_of(first)) return launch(first, kernel);
  std::set<std::pair<cudaEvent_t, cudaStream_t>> ordered;
  for (auto& operation : group) ordered.emplace(operation.comm->last_launch, operation.stream);
  for (auto [event, stream] : ordered) {
    wait_for_event(first, event);
    if (stream == first) continue;
    record_event(event, stream);
    wait_for_event(first, event);
  }
  cudaError_t result = launch(first, kernel);
  for (auto [event, stream] : ordered) {
    record_event(event, first);
    if (stream != first) wait_for_event(stream, event);
  }
  return result;
}

}  // namespace

ncclResult_t submit(Operation operation) {
  ncclGroupStart();
  grouped.push_back(std::move(operation));
  return ncclGroupEnd();
}

extern "C" {

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0 || grouped.empty()) return ncclSuccess;
  Group group = std::exchange(grouped, {});
  count_call();
  if (sticky_error) return from_cuda(sticky_error);
  connect_group(group);
  if (any_aborted(group)) return ncclInternalError;
  return from_cuda(sticky_error ? sticky_error.load() : launch_group(group));
}

}  // extern "C"
