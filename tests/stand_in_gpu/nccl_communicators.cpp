// Setting communicators up, ending them, and their errors.
#include "nccl_communicators.h"

#include <cstring>
#include <random>

#include "calls.h"
#include "waits.h"

namespace {

std::atomic<const char*> last_nccl_error{""};

// What each rank tells the others in ncclCommSplit.
struct SplitRequest {
  int color;
  int key;
};

}  // namespace

ncclComm::ncclComm(std::string id, int rank, int size)
    : id(std::move(id)), rank(rank), size(size), sent(size), received(size) {
  cudaEventCreate(&last_launch);
}

Message ncclComm::to(int peer, const std::string& tag) const {
  return {id, tag, rank, peer};
}

Message ncclComm::from(int peer, const std::string& tag) const {
  return {id, tag, peer, rank};
}

Exchange::Exchange(ncclComm_t comm, std::string tag, std::string mine)
    : parts(comm->size), comm_(comm), tag_(std::move(tag)) {
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    comm->to(peer, tag_).post(mine);
    missing_.insert(peer);
  }
  parts[comm->rank] = std::move(mine);
}

bool Exchange::poll() {
  while (!missing_.empty()) {
    int peer = *missing_.begin();
    auto part = comm_->from(peer, tag_).take();
    if (!part) return false;
    parts[peer] = std::move(*part);
    missing_.erase(peer);
  }
  return true;
}

ncclResult_t Exchange::wait() {
  spin_until([&] { return poll() || comm_->aborted; });
  return comm_->aborted ? ncclInternalError : from_cuda(sticky_error);
}

ncclResult_t from_cuda(cudaError_t error) {
  if (error == cudaSuccess) return ncclSuccess;
  // Never freed, since another thread may be reading the one before.
  last_nccl_error = strdup(("Cuda failure '" + std::string(cudaGetErrorString(error)) + "'").c_str());
  return ncclUnhandledCudaError;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (sticky_error) return from_cuda(sticky_error);
  *comm = new ncclComm(id.internal, rank, size);
  return Exchange(*comm, "init", "").wait();
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t*) {
  if (sticky_error) return from_cuda(sticky_error);
  std::string name = "split" + std::to_string(parent->splits++);
  SplitRequest mine{color, key};
  Exchange exchange(parent, name, std::string(reinterpret_cast<char*>(&mine), sizeof mine));
  *child = nullptr;
  if (auto error = exchange.wait()) return error;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int rank = 0;
  int size = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    SplitRequest theirs;
    memcpy(&theirs, exchange.parts[peer].data(), sizeof theirs);
    if (theirs.color != color) continue;
    size++;
    if (std::pair(theirs.key, peer) < std::pair(key, parent->rank)) rank++;
  }
  *child = new ncclComm(parent->id + "-" + name + "-" + std::to_string(color), rank, size);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  spin_until([&] { return comm->open_operations == 0 || comm->aborted || sticky_error; });
  return from_cuda(sticky_error);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return comm ? ncclCommFinalize(comm) : ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// The network never fails here, and a peer's death goes unnoticed, as it does over NVLink.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) {
  return last_nccl_error;
}

ncclResult_t ncclCommRegister(ncclComm_t, void* memory, size_t, void** handle) {
  *handle = memory;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) {
  return ncclSuccess;
}

}  // extern "C"
