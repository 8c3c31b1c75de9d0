// The placement of threads and memory on a machine of several sockets. Python decides, and only Linux has any of this.
#pragma once

#include <span>
#include <thread>

namespace braid {

// Lets a thread run only on these processors.
void bind_thread(std::thread& thread, std::span<const int> cpus);

// Spreads the pages of a fresh mapping over these NUMA nodes. False if the system refuses, as most containers do.
bool interleave_pages(void* start, size_t size, std::span<const int> nodes);

}  // namespace braid
