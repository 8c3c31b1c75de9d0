// Linux's calls that place threads and memory. On other systems they do nothing.
#include "runtime/placement.h"

#if defined(__linux__)
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "runtime/check.h"

namespace braid {
namespace {

constexpr int kMaskBits = 8192;
constexpr int kWordBits = 8 * sizeof(unsigned long);

// Returns a set of processors or nodes as the bit mask that the system takes.
auto mask_of(std::span<const int> members) {
  std::array<unsigned long, kMaskBits / kWordBits> mask{};
  for (const int member : members) {
    require(member >= 0 && member < kMaskBits, "a processor's or a node's number is out of range");
    mask[member / kWordBits] |= 1ul << member % kWordBits;
  }
  return mask;
}

}  // namespace

void bind_thread(std::thread& thread, std::span<const int> cpus) {
  const auto mask = mask_of(cpus);
  const int error =
      pthread_setaffinity_np(thread.native_handle(), sizeof mask, reinterpret_cast<const cpu_set_t*>(&mask));
  require(error == 0, "a thread cannot be bound to its processors");
}

bool interleave_pages(void* start, size_t size, std::span<const int> nodes) {
  constexpr int kInterleave = 3;  // MPOL_INTERLEAVE, without libnuma's header
  return syscall(SYS_mbind, start, size, kInterleave, mask_of(nodes).data(), kMaskBits, 0) == 0;
}

}  // namespace braid
#else
namespace braid {

void bind_thread(std::thread&, std::span<const int>) {}
bool interleave_pages(void*, size_t, std::span<const int>) { return false; }

}  // namespace braid
#endif
