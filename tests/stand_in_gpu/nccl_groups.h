// Launching NCCL's operations, singly or in a group. The call returns, and the stream waits for the peers.
#pragma once

#include "nccl_communicators.h"
#include "waits.h"

struct Operation {
  ncclComm_t comm;
  cudaStream_t stream;
  // Both begin something, and return a condition that advances it and holds once it is over.
  // The first runs on the host, and is null if the peers are connected already. The second runs on the stream.
  std::function<Condition()> connect;
  std::function<Condition()> start;
};

ncclResult_t submit(Operation operation);
