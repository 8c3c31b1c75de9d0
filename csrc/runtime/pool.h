// The thread pool. The calling thread is worker zero.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace braid {

// Each worker is dealt a run of consecutive tasks, so that it reads memory in order, and steals from the ends of the
// others' runs when its own is done. A job is over when its tasks are, whoever did them: a worker that is asleep or
// has lost its core holds nobody up. One thread at a time may call `run`.
class Pool {
 public:
  explicit Pool(int num_threads);
  ~Pool() { stop(); }

  int size() const { return int(runs_.size()); }

  // Calls task(index, worker) for every index below `count`. A task must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || size() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int index, int worker) { (*static_cast<const Task*>(erased))(index, worker); };
    deal_and_work(count);
  }

 private:
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // the end in the high half, the next task in the low half
    int claim(bool from_front);       // -1 when empty
  };

  void deal_and_work(int count);
  void work(int worker);
  void serve(int worker);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> threads_;
  // Read only after a claim, which proves that the job is still open.
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> num_jobs_{0};
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace braid
