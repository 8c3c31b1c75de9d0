// GGUF's K and ternary formats: 256 weights a block. K groups have small integer scales under the binary16 `d`.
#pragma once

#include <array>

#include "formats/block.h"

namespace braid::formats {

// Returns one step of a group, from 64 bytes whose every 32 hold the bit pairs of four groups.
BRAID_INLINE U32 bit_pairs(Block block, int offset, size_t index, int step, int to = 0) {
  return byte_bits<2>(block.word(offset + index / 4 * 32 + 4 * step), index % 4 * 2, to);
}

// | 16 bytes: a 4-bit scale and minimum for each half group | 64 bytes of bit pairs | d | dmin |
struct Q2_K : Integers {
  static constexpr auto kName = "Q2_K";
  static constexpr int kWeights = 256, kBytes = 84, kScales = 2;
  static constexpr bool kHasOffset = true;
  static constexpr int field_size(int offset) { return offset < 80 ? 4 : 2; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const auto nibble = [&](int which) BRAID_LAMBDA { return to_float(block.item<4>(0, 4 * index + which)); };
    const F32 d = block.half(80);
    const F32 dmin = block.half(82);
    return {{d * nibble(0), d * nibble(2)}, {dmin * nibble(1), dmin * nibble(3)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) { return bit_pairs(block, 16, index, step); }
};

// | 32 bytes whose bit g is group g's third bit | 64 bytes of bit pairs | 12 bytes: 16 scales of 6 bits | d |
struct Q3_K : Integers {
  static constexpr auto kName = "Q3_K";
  static constexpr int kWeights = 256, kBytes = 110, kBits = 6, kZero = 32, kScales = 2;
  static constexpr int field_size(int offset) { return offset < 108 ? 4 : 2; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const U32 four = byte_bits<4>(block.word(96 + index / 2 % 2 * 4), index / 4 * 4) |
                     byte_bits<2>(block.word(104), index / 2 * 2, 4);
    const auto scale = [&](int half) BRAID_LAMBDA { return unsigned_byte(four, index % 2 * 2 + half) - 32; };
    return {{block.half(108) * scale(0), block.half(108) * scale(1)}};
  }
  // Moves the zero from 4 to 32, where it costs nothing.
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    return (bit_pairs(block, 32, index, step) | byte_bits<1>(block.word(4 * step), index) << 2) + 0x1c1c1c1c;
  }
};

// | d | dmin | 12 bytes: a 6-bit scale and minimum for each group | ...
//
// Groups 0 to 3 have their scales in the first word and their minimums in the second. Groups 4 to 7 have their low
// nibbles in the third, and their top bits above those of groups 0 to 3.
struct ScaleAndMinimum : Integers {
  static constexpr int kWeights = 256, kHeader = 0;
  static constexpr bool kHasOffset = true;
  static constexpr int field_size(int offset) { return offset < 4 ? 2 : 4; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const auto six_bits = [&](int which) BRAID_LAMBDA {
      const U32 early = block.word(4 + 4 * which);
      const U32 late = byte_bits<4>(block.word(12), 4 * which) | byte_bits<2>(early, 6, 4);
      return to_float((index < 4 ? early : late) >> index % 4 * 8 & 63);
    };
    return {{block.half(0) * six_bits(0)}, {block.half(2) * six_bits(1)}};
  }

  // Returns one step of a group. Every 32 bytes from `offset` on hold two groups, the even one in its low nibbles.
  static BRAID_INLINE U32 nibbles(Block block, int offset, int index, int step) {
    return byte_bits<4>(block.word(offset + index / 2 * 32 + 4 * step), index % 2 * 4);
  }
};

// ... | 128 nibble bytes |
struct Q4_K : ScaleAndMinimum {
  static constexpr auto kName = "Q4_K";
  static constexpr int kBytes = 144;

  static BRAID_INLINE U32 codes(Block block, int index, int step) { return nibbles(block, 16, index, step); }
};

// ... | 32 bytes whose bit g is group g's fifth bit | 128 nibble bytes |
struct Q5_K : ScaleAndMinimum {
  static constexpr auto kName = "Q5_K";
  static constexpr int kBytes = 176, kBits = 5;

  static BRAID_INLINE U32 codes(Block block, int index, int step) {
    return nibbles(block, 48, index, step) | byte_bits<1>(block.word(16 + 4 * step), index, 4);
  }
};

// | 128 nibble bytes | 64 bytes of top bit pairs | 16 signed scales | d |
//
// Each half of the block has 64 nibble bytes (groups 0 and 1 low, 2 and 3 high) and 32 bytes of bit pairs.
struct Q6_K : Integers {
  static constexpr auto kName = "Q6_K";
  static constexpr int kWeights = 256, kBytes = 210, kHeader = 192, kBits = 6, kZero = 32, kScales = 2;
  static constexpr int field_size(int offset) { return offset == 208 ? 2 : 4; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const U32 four = block.word(index / 2 * 4);
    const F32 d = block.half(16);
    return {{d * signed_byte(four, index % 2 * 2), d * signed_byte(four, index % 2 * 2 + 1)}};
  }

  static BRAID_INLINE U32 codes(Block block, int index, int step) {
    const int half = index / 4;
    const int within = index % 4;
    return byte_bits<4>(block.word(64 * half + within % 2 * 32 + 4 * step), within / 2 * 4) |
           bit_pairs(block, 128, index, step, 4);
  }
};

// | 52 bytes of base-3 digits | d |
//
// A byte is a fraction of 256 with five digits. Sections of 32, 16 and 4 bytes give all their first digits, then all
// their second ones, and so on.
struct TQ1_0 : Integers {
  static constexpr auto kName = "TQ1_0";
  static constexpr int kWeights = 256, kBytes = 54, kZero = 1;
  static constexpr int field_size(int offset) { return offset < 52 ? 4 : 2; }

  // Where a step's four digits are: the offset of their word, and the power of 3 that moves them to the front.
  struct Digit {
    uint32_t offset, power;
  };
  static constexpr auto kDigits = [] {
    std::array<Digit, kWeights / 4> digits{};
    size_t at = 0;
    for (const auto& [start, num_bytes, num_digits] : {std::array{0u, 32u, 5u}, {32u, 16u, 5u}, {48u, 4u, 4u}}) {
      uint32_t power = 1;
      for (uint32_t digit = 0; digit < num_digits; ++digit) {
        for (uint32_t byte = 0; byte < num_bytes; byte += 4) {
          digits[at] = {start + byte, power};
          ++at;
        }
        power *= 3;
      }
    }
    return digits;
  }();

  static BRAID_INLINE Scales scales(Block block, int) { return {{block.half(52)}}; }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const Digit& digit = kDigits[index * kSteps + step];
    const U32 bytes = block.word(digit.offset);
    // Returns the digits of bytes 0 and 2, in bytes 1 and 3. Three times a fraction carries its first digit over.
    const auto digits = [&](U32 word) BRAID_LAMBDA {
      const U32 fractions = U32(U16(word & 0x00ff00ff) * uint16_t(digit.power)) & 0x00ff00ff;
      return U32(U16(fractions) * 3) & 0x03000300;
    };
    return digits(bytes) >> 8 | digits(bytes >> 8);
  }
};

// | 64 bytes of bit pairs | d |
struct TQ2_0 : Integers {
  static constexpr auto kName = "TQ2_0";
  static constexpr int kWeights = 256, kBytes = 66, kZero = 1;
  static constexpr int field_size(int offset) { return offset < 64 ? 4 : 2; }

  static BRAID_INLINE Scales scales(Block block, int) { return {{block.half(64)}}; }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) { return bit_pairs(block, 0, index, step); }
};

}  // namespace braid::formats
