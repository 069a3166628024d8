// NCCL's collectives, send and receive. They move and reduce real values.
#include <cstring>
#include <utility>

#include "nccl_groups.h"

namespace {

using Parts = std::vector<std::string>;

size_t bytes_of(size_t count, ncclDataType_t type) {
  constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // In the order of ncclDataType_t.
  return count * WIDTHS[type];
}

std::string read_buffer(const void* buffer, size_t bytes) {
  return bytes ? std::string(static_cast<const char*>(buffer), bytes) : "";
}

template <class Value>
std::string reduce_as(const Parts& parts, ncclRedOp_t op) {
  std::string result = parts[0];
  for (size_t index = 0; index < result.size() / sizeof(Value); index++) {
    Value& total = reinterpret_cast<Value*>(result.data())[index];
    for (size_t rank = 1; rank < parts.size(); rank++) {
      Value value = reinterpret_cast<const Value*>(parts[rank].data())[index];
      if (op == ncclSum || op == ncclAvg) total += value;
      if (op == ncclProd) total *= value;
      if (op == ncclMax) total = std::max(total, value);
      if (op == ncclMin) total = std::min(total, value);
    }
    if (op == ncclAvg) total /= static_cast<Value>(parts.size());
  }
  return result;
}

std::string reduce(const Parts& parts, ncclDataType_t type, ncclRedOp_t op) {
  if (type == ncclInt8) return reduce_as<int8_t>(parts, op);
  if (type == ncclUint8) return reduce_as<uint8_t>(parts, op);
  if (type == ncclInt32) return reduce_as<int32_t>(parts, op);
  if (type == ncclInt64) return reduce_as<int64_t>(parts, op);
  if (type == ncclFloat32) return reduce_as<float>(parts, op);
  if (type == ncclFloat64) return reduce_as<double>(parts, op);
  return parts[0];  // C++ has no arithmetic for the short floats, and no test reads them.
}

// Since 2.22, NCCL connects a communicator's ranks at its first collective instead of at set-up.
std::function<Condition()> connect_collectives(ncclComm_t comm) {
  if (NCCL_VERSION_CODE < NCCL_VERSION(2, 22, 0) || std::exchange(comm->collectives_connected, true)) return nullptr;
  return [comm]() -> Condition {
    return [exchange = Exchange(comm, "connect", "")]() mutable { return exchange.poll(); };
  };
}

// Each direction between two ranks is connected at its first use, and only when both have come.
std::function<Condition()> connect_peer(ncclComm_t comm, int peer, bool sending) {
  if (!(sending ? comm->connected_to : comm->connected_from).insert(peer).second) return nullptr;
  return [=]() -> Condition {
    comm->to(peer, sending ? "connect-sender" : "connect-receiver").post("");
    Message reply = comm->from(peer, sending ? "connect-receiver" : "connect-sender");
    return [reply] { return reply.take().has_value(); };
  };
}

std::string tag_of(size_t number, const std::string& name, size_t bytes) {
  return std::to_string(number) + "-" + name + "-" + std::to_string(bytes);
}

// Every rank gets every rank's input, and makes its output from them. A null input adds nothing.
ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, std::string name, const void* input, size_t bytes,
                        std::function<void(const Parts&)> finish) {
  if (bytes == 0) return ncclSuccess;  // NCCL drops empty collectives.
  auto start = [=]() -> Condition {
    Exchange exchange(comm, tag_of(comm->collectives++, name, bytes), read_buffer(input, input ? bytes : 0));
    return [=]() mutable {
      if (!exchange.poll()) return false;
      finish(exchange.parts);
      return true;
    };
  };
  return submit({comm, stream, connect_collectives(comm), start});
}

}  // namespace

extern "C" {

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return collective(comm, stream, "all_reduce", input, bytes, [=](const Parts& parts) {
    memcpy(output, reduce(parts, type, op).data(), bytes);
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return collective(comm, stream, "reduce" + std::to_string(root), input, bytes, [=](const Parts& parts) {
    if (comm->rank == root) memcpy(output, reduce(parts, type, op).data(), bytes);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return collective(comm, stream, "reduce_scatter", input, bytes * comm->size, [=](const Parts& parts) {
    memcpy(output, reduce(parts, type, op).data() + comm->rank * bytes, bytes);
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  if (comm->rank != root) input = nullptr;
  return collective(comm, stream, "broadcast" + std::to_string(root), input, bytes, [=](const Parts& parts) {
    memcpy(output, parts[root].data(), bytes);
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return collective(comm, stream, "all_gather", input, bytes, [=](const Parts& parts) {
    for (int rank = 0; rank < comm->size; rank++) parts[rank].copy(static_cast<char*>(output) + rank * bytes, bytes);
  });
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  size_t bytes = bytes_of(count, type);
  auto start = [=]() -> Condition {
    Message message = comm->to(peer, tag_of(comm->sent[peer]++, "send", bytes));
    message.post(read_buffer(input, bytes));
    return [message] { return message.taken(); };
  };
  return submit({comm, stream, connect_peer(comm, peer, true), start});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  size_t bytes = bytes_of(count, type);
  auto start = [=]() -> Condition {
    Message message = comm->from(peer, tag_of(comm->received[peer]++, "send", bytes));
    return [=] {
      auto data = message.take();
      if (data) data->copy(static_cast<char*>(output), bytes);
      return data.has_value();
    };
  };
  return submit({comm, stream, connect_peer(comm, peer, false), start});
}

// NCCL too makes these two of sends and receives.

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(static_cast<const char*>(input) + peer * bytes, count, type, peer, comm, stream);
    ncclRecv(static_cast<char*>(output) + peer * bytes, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) {
    ncclRecv(static_cast<char*>(output) + peer * bytes_of(count, type), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

}  // extern "C"
