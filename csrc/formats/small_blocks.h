// GGUF's formats with 32 weights a block. `d` is a binary16 scale; nibble byte j holds weights j and j + 16.
#pragma once

#include "formats/block.h"

namespace braid::formats {

struct SmallBlock : Integers {
  static constexpr int kWeights = 32;
  static constexpr int field_size(int offset) { return offset == 0 ? 2 : 4; }

  // Weights 4 * step to 4 * step + 3 of the 16 nibble bytes at `offset`.
  static BRAID_INLINE U32 nibbles(Block block, int offset, int step) {
    return byte_bits<4>(block.word(offset + step % 4 * 4), step / 4 * 4);
  }
};

// | d | 16 nibble bytes |
struct Q4_0 : SmallBlock {
  static constexpr auto kName = "Q4_0";
  static constexpr int kBytes = 18, kZero = 8;

  static BRAID_INLINE Group decode(Block block, int) {
    Group group{.scales = {block.half(0)}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] = nibbles(block, 2, step);
    return group;
  }
};

// | d | 32 fifth bits | 16 nibble bytes |
struct Q5_0 : SmallBlock {
  static constexpr auto kName = "Q5_0";
  static constexpr int kBytes = 22, kBits = 5, kZero = 16;

  // Moves weight j's fifth bit to bit j / 4 of byte j % 4, so that one shift lines up four of them.
  static void prepare(uint8_t* block) {
    const uint32_t stored = load<uint32_t>(block + 2);
    for (int byte = 0; byte < 4; ++byte) {
      uint32_t bits = stored >> byte & 0x11111111;
      bits = (bits | bits >> 3) & 0x03030303;
      bits = (bits | bits >> 6) & 0x000f000f;
      block[2 + byte] = uint8_t(bits | bits >> 12);
    }
  }

  static BRAID_INLINE Group decode(Block block, int) {
    Group group{.scales = {block.half(0)}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step)
      group.codes[step] = nibbles(block, 6, step) | byte_bits<1>(block.word(2), step, 4);
    return group;
  }
};

// | d | 32 signed bytes |
struct Q8_0 : SmallBlock {
  static constexpr auto kName = "Q8_0";
  static constexpr int kBytes = 34, kBits = 8;

  static BRAID_INLINE Group decode(Block block, int) {
    Group group{.scales = {block.half(0)}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] = block.word(2 + 4 * step);
    return group;
  }
};

// | exponent | 16 nibble bytes |   A nibble is a 4-bit float, and an integer once it is doubled.
struct MXFP4 : SmallBlock {
  static constexpr auto kName = "MXFP4";
  static constexpr int kBytes = 17, kBits = 5, kZero = 16;
  static constexpr int field_size(int offset) { return offset == 0 ? 1 : 4; }
  static constexpr int8_t kCodes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

  static BRAID_INLINE Group decode(Block block, int) {
    Group group{.scales = {power_of_two(block.byte(0), -128)}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] = lookup(kCodes, nibbles(block, 1, step));
    return group;
  }
};

}  // namespace braid::formats
