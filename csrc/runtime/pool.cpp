#include "runtime/pool.h"

#include <chrono>

#include "runtime/check.h"

namespace braid {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps.
constexpr auto kPatience = std::chrono::milliseconds(1);

// Polls for kPatience at most. Yields now and then, in case the awaited thread needs this core.
template <class Condition>
bool spin_until(Condition holds) {
  const auto deadline = Clock::now() + kPatience;
  do {
    for (int spin = 0; spin < 256; ++spin) {
      if (holds()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  return false;
}

size_t checked_size(int num_threads) {
  require(num_threads >= 1 && num_threads <= 1024, "a pool has 1 to 1024 threads");
  return num_threads;
}

}  // namespace

Pool::Pool(int num_threads) : runs_(checked_size(num_threads)) {
  try {
    for (int worker = 1; worker < num_threads; ++worker) threads_.emplace_back([this, worker] { serve(worker); });
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++num_jobs_;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

int Pool::Run::claim(bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const uint64_t left = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, left, std::memory_order_acquire, std::memory_order_relaxed))
      return int(from_front ? uint32_t(seen) : left >> 32);
  }
  return -1;
}

void Pool::deal_and_work(int count) {
  unfinished_.store(count, std::memory_order_relaxed);
  for (int worker = 0; worker < size(); ++worker) {
    const uint64_t begin = uint64_t(count) * worker / size(), end = uint64_t(count) * (worker + 1) / size();
    runs_[worker].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++num_jobs_;
  if (num_asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; }))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
}

void Pool::work(int worker) {
  int finished = 0;
  for (int step = 0; step < size(); ++step) {
    Run& run = runs_[(worker + step) % size()];
    for (int index; (index = run.claim(step == 0)) >= 0; ++finished) call_(task_, index, worker);
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int worker) {
  for (uint64_t seen = 0;;) {
    const auto posted = [&] { return num_jobs_ != seen; };
    if (!spin_until(posted)) {
      std::unique_lock lock(mutex_);
      ++num_asleep_;
      wake_.wait(lock, posted);
      --num_asleep_;
    }
    seen = num_jobs_;
    if (stopping_) return;
    work(worker);
  }
}

}  // namespace braid
