// Messages between ranks, as files.
#include "nccl_messages.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace {

[[noreturn]] void fail_on(const std::string& path) {
  perror(("stand-in GPU: " + path).c_str());
  abort();
}

}  // namespace

std::string Message::path() const {
  static const char* folder = getenv("STAND_IN_GPU_DIR");
  if (!folder) {
    fputs("stand-in GPU: set STAND_IN_GPU_DIR to a folder that all ranks share\n", stderr);
    abort();
  }
  return folder + ("/" + communicator + "." + tag + "." + std::to_string(from) + "-" + std::to_string(to));
}

void Message::post(const std::string& data) const {
  std::string unfinished = path() + "~";
  int file = open(unfinished.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
  if (file < 0 || write(file, data.data(), data.size()) != static_cast<ssize_t>(data.size())) fail_on(unfinished);
  close(file);
  if (rename(unfinished.c_str(), path().c_str())) fail_on(unfinished);
}

std::optional<std::string> Message::take() const {
  struct stat status;
  if (stat(path().c_str(), &status)) return std::nullopt;
  std::string data(status.st_size, '\0');
  int file = open(path().c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0 || read(file, data.data(), data.size()) != status.st_size) fail_on(path());
  close(file);
  unlink(path().c_str());
  return data;
}

bool Message::taken() const {
  return access(path().c_str(), F_OK) != 0;
}
