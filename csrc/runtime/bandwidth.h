// A measure of the memory's speed, for profiles to compare the kernels with.
#pragma once

namespace braid {

// Returns the bytes a second at which this many threads can read memory, by the best of several access patterns.
double measure_read_bandwidth(int num_threads);

}  // namespace braid
