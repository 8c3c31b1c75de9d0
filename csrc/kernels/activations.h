// Activations as the integer products take them: 8 bits, with a scale for each group of 32.
#pragma once

#include "formats/block.h"

namespace braid {

struct InputGroup {
  int8_t codes[kGroup];
  float scale;
  float negated_sums[2];  // of all the values and of the last 16, which meet the weights' offsets
  // Starting values for dot_small. They take 16 from every weight code of the group, or 32 from those of each half,
  // which keeps the sums of 5- and 6-bit codes within 16 bits.
  uint32_t less_16, less_32[2];

  // What the sums of one of the group's kParts parts start from.
  template <int kBits, int kParts>
  BRAID_INLINE U32 start(int part) const {
    if constexpr (kBits == 8 && kSignedExcess > 0)
      return kParts == 1 ? splat_word(&less_16) * (kSignedExcess / 16)
                         : splat_word(&less_32[part]) * (kSignedExcess / 32);
    return kBits == 5 ? splat_word(&less_16) : kBits == 6 ? splat_word(&less_32[part]) : U32{};
  }
};

BRAID_INLINE void quantize_group(const float* values, InputGroup& group) {
  F32 largest{};
  for (int at = 0; at < kGroup; at += kLanes) largest = max(abs(load(values + at)), largest);
  const float peak = reduce_max(largest), inverse = peak > 1e-30f ? 127 / peak : 0;
  int pairs[2][2];  // the sums of each half's codes that come first and second in a lane of dot_small
  for (int half = 0; half < 2; ++half) {
    I32 sums{};
    for (int at = 16 * half; at < 16 * half + 16; at += kLanes) {
      const I32 codes = round_to_int(load(values + at) * inverse);
      store_i8(group.codes + at, codes);
      sums += codes;
    }
    const uint32_t both = reduce_sum(lane_numbers() & 2 ? U32(sums) << 16 : U32(sums));
    pairs[half][0] = int16_t(both), pairs[half][1] = int16_t((both - pairs[half][0]) >> 16);
  }
  group.scale = peak / 127;
  group.negated_sums[0] = -group.scale * float(pairs[0][0] + pairs[0][1] + pairs[1][0] + pairs[1][1]);
  group.negated_sums[1] = -group.scale * float(pairs[1][0] + pairs[1][1]);
  group.less_16 = small_sum(-16 * (pairs[0][0] + pairs[1][0]), -16 * (pairs[0][1] + pairs[1][1]));
  for (int half = 0; half < 2; ++half) group.less_32[half] = small_sum(-32 * pairs[half][0], -32 * pairs[half][1]);
}

}  // namespace braid
