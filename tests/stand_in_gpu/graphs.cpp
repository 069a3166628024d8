// Captured graphs: instantiating and replaying them, and the objects whose lifetime is tied to them.
#include "calls.h"
#include "capture.h"

namespace {

// An executable graph is a copy of the captured one.
template <class Handle>
Graph* graph_of(Handle handle) {
  return reinterpret_cast<Graph*>(handle);
}

// The caller's references to a user object. Each graph that retains it holds a copy of one.
using References = std::vector<std::shared_ptr<void>>;

void drop_references(cudaUserObject_t object, unsigned count) {
  auto* references = reinterpret_cast<References*>(object);
  references->resize(references->size() - count);
  if (references->empty()) delete references;
}

}  // namespace

extern "C" {

// torch asks only for the count, to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return in_context([&] {
    *count = graph_of(graph)->nodes.size();
    return nodes ? cudaErrorNotSupported : cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return in_context([&] {
    *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*graph_of(graph)));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

// A replay takes one place in the launch queue, however many nodes it has.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return in_context([&] {
    return launch(stream, [graph = *graph_of(executable)]() -> Task {
      std::vector<Task> tasks;
      for (const Launch& node : graph.nodes) tasks.push_back(node());
      return [tasks, kept_alive = graph.user_objects] {
        for (const Task& task : tasks) {
          if (task && !sticky_error) task();
        }
      };
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return in_context([&] {
    delete graph_of(graph);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy, unsigned count,
                                 unsigned) {
  return in_context([&] {
    // CUDA runs the destructor on a thread of its own, so it may take locks that the releasing thread holds.
    std::shared_ptr<void> owner(pointer, [destroy](void* owned) { std::thread(destroy, owned).detach(); });
    *object = reinterpret_cast<cudaUserObject_t>(new References(count, owner));
    return cudaSuccess;
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return in_context([&] {
    drop_references(object, count);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  return in_context([&] {
    graph_of(graph)->user_objects.push_back(reinterpret_cast<References*>(object)->front());
    if (flags & cudaGraphUserObjectMove) drop_references(object, count);
    return cudaSuccess;
  });
}

}  // extern "C"
