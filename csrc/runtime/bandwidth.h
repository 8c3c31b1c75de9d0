#pragma once

namespace braid {

// The bytes a second at which this many threads can read memory, by the best of several access patterns.
double measure_read_bandwidth(int num_threads);

}  // namespace braid
