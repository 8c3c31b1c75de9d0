// For ThreadSanitizer: jobs of every size, between which the workers spin or sleep, on plain memory.
#include <chrono>
#include <cstdio>
#include <random>

#include "runtime/pool.h"

int main() {
  std::mt19937 random(0);
  for (const int num_threads : {2, 3, 8, 33}) {
    braid::Pool pool(num_threads);
    std::vector<int> counts(5000), expected(5000), by_worker(num_threads);
    for (int job = 0; job < 3000; ++job) {
      const size_t limit = job % 100 == 0 ? counts.size() : 40;
      const int count = random() % limit;
      pool.run(count, [&](int index, int worker) {
        ++counts[index];
        ++by_worker[worker];
      });
      for (int index = 0; index < count; ++index) {
        ++expected[index];
        if (counts[index] != expected[index]) {
          std::puts("a task did not run exactly once");
          return 1;
        }
      }
      if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
  }
  std::puts("the pool ran every task once");
}
