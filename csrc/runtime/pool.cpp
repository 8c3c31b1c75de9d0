// How the pool's workers wait for a job and divide its tasks.
#include "runtime/pool.h"

#include <algorithm>
#include <chrono>

#include "runtime/check.h"
#include "runtime/placement.h"

namespace braid {
namespace {

using Clock = std::chrono::steady_clock;

// A thread spins this long before it sleeps, which is enough to bridge the Python between two steps.
constexpr auto kPatience = std::chrono::milliseconds(1);

// Up to here the awaited thread most likely runs, and a yield would give a busy neighbour a whole time slice.
constexpr auto kBeforeYielding = std::chrono::microseconds(150);

// A range is claimed in this many pieces at most.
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

Pool::Pool(int num_threads, const std::vector<std::vector<int>>& cpus) : ranges_(checked_size(num_threads)) {
  require(cpus.empty() || cpus.size() == ranges_.size(), "each worker has its processors");
  try {
    for (int worker = 1; worker < num_threads; ++worker) {
      crew_->threads.emplace_back([this, worker] { serve(worker); });
      if (!cpus.empty()) bind_thread(crew_->threads.back(), cpus[worker]);
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  if (is_forked()) {
    static_cast<void>(crew_.release());
    return;
  }
  stopping_ = true;
  post(0);
  for (std::thread& thread : crew_->threads) thread.join();
}

int Pool::claim(Job job, Range& range, int num_pieces, bool from_front) {
  Claims seen = range.claims.load(std::memory_order_acquire);
  while (true) {
    // Other claims are an earlier job's, unless this worker is so late that `job` is over.
    if (seen.job != job.number && job_.load(std::memory_order_acquire) != job) return -1;
    Claims next = seen.job == job.number ? seen : Claims{job.number, 0, 0};
    if (next.front + next.back == num_pieces) return -1;
    int piece;
    if (from_front) {
      piece = next.front;
      ++next.front;
    } else {
      ++next.back;
      piece = num_pieces - next.back;
    }
    // A failed exchange leaves the current claims in `seen`.
    if (range.claims.compare_exchange_weak(seen, next, std::memory_order_acq_rel, std::memory_order_acquire))
      return piece;
  }
}

void Pool::post(int count) {
  unfinished_.store(count, std::memory_order_relaxed);
  job_ = Job{job_.load(std::memory_order_relaxed).number + 1, uint32_t(count)};
  if (num_asleep_ > 0 && !is_forked()) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
}

void Pool::post_and_work(int count) {
  post(count);
  work(job_.load(std::memory_order_relaxed), 0);
  while (!spin_until(size(), [this] { return unfinished_.load(std::memory_order_acquire) == 0; }))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
}

void Pool::work(Job job, int worker) {
  const int64_t count = job.count;
  const int64_t num_ranges = std::min<int64_t>(size(), count);
  // A job of few tasks is left to the workers that are nearest to the caller.
  if (worker >= num_ranges) return;
  int finished = 0;
  for (int distance = 0; distance < num_ranges; ++distance) {
    const int64_t owner = (worker + distance) % num_ranges;
    const int64_t begin = count * owner / num_ranges;
    const int64_t end = count * (owner + 1) / num_ranges;
    // Both quotients are rounded up. No range is empty.
    const int64_t piece_tasks = (end - begin - 1) / kMaxPieces + 1;
    const int64_t num_pieces = (end - begin - 1) / piece_tasks + 1;
    while (true) {
      const int piece = claim(job, ranges_[owner], int(num_pieces), /*from_front=*/distance == 0);
      if (piece < 0) break;
      const int64_t first = begin + piece * piece_tasks;
      for (int64_t index = first; index < std::min(end, first + piece_tasks); ++index) {
        call_(task_, int(index), worker);
        ++finished;
      }
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int worker) {
  Job seen{};
  while (true) {
    const auto posted = [&] { return job_.load() != seen; };
    if (!spin_until(size(), posted)) {
      std::unique_lock lock(crew_->mutex);
      ++num_asleep_;
      crew_->wake.wait(lock, posted);
      --num_asleep_;
    }
    seen = job_;
    if (stopping_) return;
    work(seen, worker);
  }
}

}  // namespace braid
