// Activations as the integer products take them: 8 bits, with a scale for each group of 32.
#pragma once

#include "formats/block.h"

namespace braid {

struct InputGroup {
  int8_t codes[kGroup];
  float scale;
  float negated_sums[2];  // of all the values and of the last 16, which meet the weights' offsets
  // Starting values for dot_pairs. They take 16 from every weight code of the group, or 32 from those of each half,
  // which keeps the sums of 5- and 6-bit codes within 16 bits.
  int16_t less_16[2], less_32[2][2];
};

BRAID_INLINE void quantize_group(const float* values, InputGroup& group) {
  F32 largest{};
  for (int at = 0; at < kGroup; at += kLanes) largest = max(abs(load(values + at)), largest);
  const float peak = reduce_max(largest), inverse = peak > 1e-30f ? 127 / peak : 0;
  int pairs[2][2];
  for (int half = 0; half < 2; ++half) {
    I32 sums{};
    for (int at = 16 * half; at < 16 * half + 16; at += kLanes) {
      const I32 codes = round_to_int(load(values + at) * inverse);
      store_i8(group.codes + at, codes);
      sums += codes;
    }
    pairs[half][0] = pairs[half][1] = 0;
    BRAID_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) pairs[half][lane / 2 % 2] += sums[lane];
  }
  group.scale = peak / 127;
  group.negated_sums[0] = -group.scale * float(pairs[0][0] + pairs[0][1] + pairs[1][0] + pairs[1][1]);
  group.negated_sums[1] = -group.scale * float(pairs[1][0] + pairs[1][1]);
  for (int pair = 0; pair < 2; ++pair) {
    group.less_16[pair] = int16_t(-16 * (pairs[0][pair] + pairs[1][pair]));
    for (int half = 0; half < 2; ++half) group.less_32[half][pair] = int16_t(-32 * pairs[half][pair]);
  }
}

}  // namespace braid
