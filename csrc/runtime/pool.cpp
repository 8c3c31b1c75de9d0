#include "runtime/pool.h"

#include <algorithm>
#include <chrono>

#include "runtime/check.h"
#include "runtime/placement.h"

namespace braid {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps.
constexpr auto kPatience = std::chrono::milliseconds(1);

// Until then the awaited thread is most likely running, and a yield would give a busy neighbour a whole time slice.
constexpr auto kBeforeYielding = std::chrono::microseconds(150);

// A run is claimed in this many pieces at most.
constexpr int kMaxPieces = 1024;

// Polls for kPatience at most. Yields now and then, in case the awaited thread needs this core.
template <class Condition>
bool spin_until(int num_threads, Condition holds) {
  static const int num_processors = int(std::thread::hardware_concurrency());
  const auto start = Clock::now();
  for (auto waited = Clock::duration{}; waited < kPatience; waited = Clock::now() - start) {
    for (int spin = 0; spin < 256; ++spin) {
      if (holds()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    if (waited > kBeforeYielding || num_threads > num_processors) std::this_thread::yield();
  }
  return false;
}

size_t checked_size(int num_threads) {
  require(num_threads >= 1 && num_threads <= 1024, "a pool has 1 to 1024 threads");
  return num_threads;
}

}  // namespace

Pool::Pool(int num_threads, const std::vector<std::vector<int>>& cpus) : runs_(checked_size(num_threads)) {
  require(cpus.empty() || cpus.size() == runs_.size(), "each worker has its processors");
  try {
    for (int worker = 1; worker < num_threads; ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
      if (!cpus.empty()) bind_thread(threads_.back(), cpus[worker]);
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  post(0);
  for (std::thread& thread : threads_) thread.join();
}

int Pool::claim(Job job, Run& run, int num_pieces, bool from_front) {
  for (Claims seen = run.claims.load(std::memory_order_acquire);;) {
    // Other claims are an earlier job's, unless this worker is so late that `job` is over.
    if (seen.job != job.number && job_.load(std::memory_order_acquire) != job) return -1;
    Claims next = seen.job == job.number ? seen : Claims{job.number, 0, 0};
    if (next.front + next.back == num_pieces) return -1;
    const int piece = from_front ? next.front++ : num_pieces - ++next.back;
    if (run.claims.compare_exchange_weak(seen, next, std::memory_order_acq_rel, std::memory_order_acquire))
      return piece;
  }
}

void Pool::post(int count) {
  unfinished_.store(count, std::memory_order_relaxed);
  job_ = Job{job_.load(std::memory_order_relaxed).number + 1, uint32_t(count)};
  if (num_asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
}

void Pool::post_and_work(int count) {
  post(count);
  work(job_.load(std::memory_order_relaxed), 0);
  while (!spin_until(size(), [this] { return unfinished_.load(std::memory_order_acquire) == 0; }))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
}

// A job of few tasks is left to the workers that are nearest to the caller.
void Pool::work(Job job, int worker) {
  const int64_t count = job.count, num_runs = std::min<int64_t>(size(), count);
  int finished = 0;
  for (int step = 0; step < num_runs && worker < num_runs; ++step) {
    const int64_t owner = (worker + step) % num_runs, begin = count * owner / num_runs,
                  end = count * (owner + 1) / num_runs;
    const int64_t length = (end - begin - 1) / kMaxPieces + 1, num_pieces = (end - begin - 1) / length + 1;
    for (int piece; (piece = claim(job, runs_[owner], int(num_pieces), step == 0)) >= 0;)
      for (int64_t index = begin + piece * length; index < std::min(end, begin + (piece + 1) * length);
           ++index, ++finished)
        call_(task_, int(index), worker);
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int worker) {
  for (Job seen{};;) {
    const auto posted = [&] { return job_.load() != seen; };
    if (!spin_until(size(), posted)) {
      std::unique_lock lock(mutex_);
      ++num_asleep_;
      wake_.wait(lock, posted);
      --num_asleep_;
    }
    seen = job_;
    if (stopping_) return;
    work(seen, worker);
  }
}

}  // namespace braid
