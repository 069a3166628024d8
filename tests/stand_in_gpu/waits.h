// The two ways to wait: spinning, as CUDA and NCCL do on the host, and sleeping, for what a real GPU does by itself.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Condition = std::function<bool()>;

// A real spin takes a whole core. This one takes about a tenth, so that several jobs fit on two cores.
inline void spin_until(const Condition& holds) {
  while (!holds()) {
    for (auto end = Clock::now() + 200us; Clock::now() < end;) {
      if (holds()) return;
    }
    std::this_thread::sleep_for(1600us);
  }
}

// Looks less often as the wait grows, so that a hang costs next to no CPU.
inline void sleep_until(const Condition& holds) {
  for (auto began = Clock::now(); !holds();) {
    std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - began) / 4, 200us, 20ms));
  }
}
