// GGUF's K formats: 256 weights a block, whose groups have small integer scales under the block's binary16 `d`.
#pragma once

#include "formats/block.h"

namespace braid::formats {

// | d | dmin | 12 bytes: a 6-bit scale and minimum for each group | ...
//
// Groups 0 to 3 have their scales in the first word and their minimums in the second. Groups 4 to 7 have their low
// nibbles in the third, and their top bits above those of groups 0 to 3.
struct ScaleAndMinimum : Integers {
  static constexpr int kWeights = 256;
  static constexpr bool kHasOffset = true;
  static constexpr int field_size(int offset) { return offset < 4 ? 2 : 4; }

  // Each run of 32 bytes at `nibbles` holds two groups, the even one in its low nibbles.
  static BRAID_INLINE Group decode_nibbles(Block block, int index, int nibbles) {
    const auto six_bits = [&](int which) BRAID_LAMBDA {
      const U32 early = block.word(4 + 4 * which);
      const U32 late = byte_bits<4>(block.word(12), 4 * which) | byte_bits<2>(early, 6, 4);
      return unsigned_byte(index < 4 ? byte_bits<6>(early, 0) : late, index % 4);
    };
    Group group{.scales = {block.half(0) * six_bits(0)}, .offset = block.half(2) * six_bits(1)};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step)
      group.codes[step] = byte_bits<4>(block.word(nibbles + index / 2 * 32 + 4 * step), index % 2 * 4);
    return group;
  }
};

// ... | 128 nibble bytes |
struct Q4_K : ScaleAndMinimum {
  static constexpr auto kName = "Q4_K";
  static constexpr int kBytes = 144;

  static BRAID_INLINE Group decode(Block block, int index) { return decode_nibbles(block, index, 16); }
};

// ... | 32 bytes whose bit g is group g's fifth bit | 128 nibble bytes |
struct Q5_K : ScaleAndMinimum {
  static constexpr auto kName = "Q5_K";
  static constexpr int kBytes = 176, kBits = 5;

  static BRAID_INLINE Group decode(Block block, int index) {
    Group group = decode_nibbles(block, index, 48);
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] |= byte_bits<1>(block.word(16 + 4 * step), index, 4);
    return group;
  }
};

// | 128 nibble bytes | 64 bytes of top bit pairs | 16 signed scales | d |
//
// Each half of the block has 64 nibble bytes (groups 0 and 1 low, 2 and 3 high) and 32 bytes of bit pairs.
struct Q6_K : Integers {
  static constexpr auto kName = "Q6_K";
  static constexpr int kWeights = 256, kBytes = 210, kBits = 6, kZero = 32, kScales = 2;
  static constexpr int field_size(int offset) { return offset == 208 ? 2 : 4; }

  static BRAID_INLINE Group decode(Block block, int index) {
    const int half = index / 4, within = index % 4;
    const U32 scales = block.word(192 + index / 2 * 4);
    const F32 d = block.half(208);
    Group group{.scales = {d * signed_byte(scales, index % 2 * 2), d * signed_byte(scales, index % 2 * 2 + 1)}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step)
      group.codes[step] = byte_bits<4>(block.word(64 * half + within % 2 * 32 + 4 * step), within / 2 * 4) |
                          byte_bits<2>(block.word(128 + 32 * half + 4 * step), 2 * within, 4);
    return group;
  }
};

}  // namespace braid::formats
