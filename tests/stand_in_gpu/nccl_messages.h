// Messages between ranks. Each is a file in $STAND_IN_GPU_DIR, which its receiver removes.
#pragma once

#include <optional>
#include <string>

// A sender and a receiver meet only if they agree on all of this, so calls that do not match wait for ever.
struct Message {
  std::string communicator;
  std::string tag;
  int from;
  int to;

  void post(const std::string& data) const;
  std::optional<std::string> take() const;
  // Only meaningful to the sender, after posting.
  bool taken() const;

 private:
  std::string path() const;
};
