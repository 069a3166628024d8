// NCCL's communicators, and the exchange among all ranks that set-up and collectives are both made of.
#pragma once

#include <nccl.h>

#include <atomic>
#include <set>
#include <vector>

#include "nccl_messages.h"

// Never freed, since queued operations may outlive ncclCommAbort.
struct ncclComm {
  ncclComm(std::string id, int rank, int size);

  Message to(int peer, const std::string& tag) const;
  Message from(int peer, const std::string& tag) const;

  const std::string id;
  const int rank;
  const int size;
  std::atomic<bool> aborted{false};
  std::atomic<int> open_operations{0};

  // Used on the host.
  size_t splits = 0;
  bool collectives_connected = false;
  std::set<int> connected_to;
  std::set<int> connected_from;
  cudaEvent_t last_launch = nullptr;

  // Counted as operations run, not as they are called, since a graph runs one call many times.
  std::atomic<size_t> collectives{0};
  std::vector<std::atomic<size_t>> sent;
  std::vector<std::atomic<size_t>> received;
};

// Gives every rank this one's data, and gathers theirs.
class Exchange {
 public:
  Exchange(ncclComm_t comm, std::string tag, std::string mine);
  // Takes what has come, and returns whether that is everything.
  bool poll();
  // Spins on the host, as NCCL's bootstrap does. Fails after an abort, or if a kernel has faulted meanwhile.
  ncclResult_t wait();

  std::vector<std::string> parts;

 private:
  ncclComm_t comm_;
  std::string tag_;
  std::set<int> missing_;
};

// Turns a CUDA error into NCCL's, and keeps the text for ncclGetLastError.
ncclResult_t from_cuda(cudaError_t error);
