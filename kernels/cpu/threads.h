#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

// Null where torch is built without MKL.
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int threads);

namespace shardopt::kernels::cpu {

// Inside a parallel region MKL gets one thread, yet plans for all that torch gave it, and its QR
// then waits for ever for the others.
class SerialLapack {
 public:
  SerialLapack() {
    at::get_num_threads();  // torch sets a new thread up on first use, which would undo this
    if (MKL_Set_Num_Threads_Local != nullptr) before_ = MKL_Set_Num_Threads_Local(1);
  }
  ~SerialLapack() {
    if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(before_);
  }
  SerialLapack(const SerialLapack&) = delete;
  SerialLapack& operator=(const SerialLapack&) = delete;

 private:
  int before_ = 0;
};

// The threads worth waking for this many multiply-adds. Inside a parallel region, one.
inline int64_t threads_for(int64_t work) {
  constexpr int64_t kWorkPerThread = int64_t{1} << 18;
  if (at::in_parallel_region()) return 1;
  return std::clamp<int64_t>(work / kWorkPerThread, 1, at::get_num_threads());
}

// Runs task(0) to task(count − 1). Threads take the next one as they finish, since the tasks of a
// triangle differ in size.
template <class Task>
void run_tasks(int64_t count, int64_t threads, const Task& task) {
  if (threads == 1 || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(count, threads), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    const SerialLapack serial;
    for (int64_t index = next++; index < count; index = next++) task(index);
  });
}

}  // namespace shardopt::kernels::cpu
