// The thread pool. The calling thread is worker zero.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace braid {

// Each worker has a range of consecutive tasks, so that it reads memory in order, and steals from the ends of the
// others' ranges when its own is done. A job is over when its tasks are, whoever did them: a worker that is asleep or
// has lost its core holds nobody up. Posting a job writes one cache line, however many workers there are. One thread at
// a time may call `run`. A forked child has none of the workers, so there the caller does all tasks.
class Pool {
 public:
  // `cpus` is empty, or lists those that each worker may run on. The caller stays where it is.
  explicit Pool(int num_threads, const std::vector<std::vector<int>>& cpus = {});
  ~Pool() { stop(); }

  int size() const { return int(ranges_.size()); }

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
  // One call of `run`.
  struct alignas(8) Job {
    uint32_t number;  // counts the jobs that have been posted
    uint32_t count;   // of its tasks
    bool operator==(const Job&) const = default;
  };

  // The numbers of pieces that one job has taken from each end of a range. For any later job they count as zero.
  struct alignas(8) Claims {
    uint32_t job;
    uint16_t front, back;
  };

  // The threads and what they sleep on. A forked child would wait forever if it used or destroyed any of this.
  struct Crew {
    pid_t process = getpid();
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  struct alignas(128) Range {
    std::atomic<Claims> claims{};
  };

  // Takes a piece from one end of a range. Returns its number, or -1 when none is left.
  int claim(Job job, Range& range, int num_pieces, bool from_front);
  // Publishes a job of `count` tasks, and wakes the workers that sleep.
  void post(int count);
  // Posts a job, takes part in it as worker zero, and waits for its last task.
  void post_and_work(int count);
  // Runs the tasks of a worker's own range, and then those that it can steal.
  void work(Job job, int worker);
  // Waits for each job and works on it, until the pool stops.
  void serve(int worker);
  void stop();
  bool is_forked() const { return getpid() != crew_->process; }

  std::vector<Range> ranges_;
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<Job> job_{};
  // These two are read only after a claim, which proves that the job is still open.
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace braid
