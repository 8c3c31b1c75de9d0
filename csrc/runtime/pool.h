// The thread pool. The calling thread is worker zero.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace braid {

// Each worker has a run of consecutive tasks, so that it reads memory in order, and steals from the ends of the others'
// runs when its own is done. A job is over when its tasks are, whoever did them: a worker that is asleep or has lost
// its core holds nobody up. Posting a job writes one cache line, however many workers there are. One thread at a time
// may call `run`.
class Pool {
 public:
  // `cpus` is empty, or lists those that each worker may run on. The caller stays where it is.
  explicit Pool(int num_threads, const std::vector<std::vector<int>>& cpus = {});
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
    post_and_work(count);
  }

 private:
  struct alignas(8) Job {
    uint32_t number, count;
    bool operator==(const Job&) const = default;
  };

  // How many pieces of a run are taken from each end. They are zero for any later job.
  struct alignas(8) Claims {
    uint32_t job;
    uint16_t front, back;
  };

  struct alignas(128) Run {
    std::atomic<Claims> claims{};
  };

  int claim(Job job, Run& run, int num_pieces, bool from_front);  // -1 when none is left
  void post(int count);
  void post_and_work(int count);
  void work(Job job, int worker);
  void serve(int worker);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> threads_;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<Job> job_{};
  // Read only after a claim, which proves that the job is still open.
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace braid
