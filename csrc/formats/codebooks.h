// GGUF's IQ formats, whose stored numbers point into fixed tables.
//
// The large tables come from the gguf package at run time (see backends/native/parameters.py). An entry's byte j has
// the level of weight j in its low nibble, and in its high one that of weight j + 4, where an entry has eight.
#pragma once

#include "formats/small_blocks.h"

namespace braid::formats {

// | d | 16 nibble bytes |
struct IQ4_NL : Integers {
  static constexpr auto kName = "IQ4_NL";
  static constexpr int kWeights = 32, kBytes = 18, kBits = 8;
  static constexpr bool kCommon = true;
  static constexpr int field_size(int offset) { return offset == 0 ? 2 : 4; }
  static constexpr int8_t kCodes[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

  static BRAID_INLINE Scales scales(Block block, int) { return {{block.half(0)}}; }
  static BRAID_INLINE U32 codes(Block block, size_t, int step) { return lookup(kCodes, nibbles(block, 2, step)); }
};

// | d | the top 2 bits of 8 scales | their low nibbles | 8 times 16 nibble bytes |
struct IQ4_XS : IQ4_NL {
  static constexpr auto kName = "IQ4_XS";
  static constexpr int kWeights = 256, kBytes = 136;
  static constexpr int field_size(int offset) { return offset < 4 ? 2 : 4; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const U32 scale = block.item<4>(4, index) | (load_u16(block.field(2)) >> 2 * index & 3) << 4;
    return {{block.half(0) * (to_float(scale) - 32)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    return lookup(kCodes, nibbles(block, 8 + 16 * index, step));
  }
};

// A group is four eighths, each of levels and sign bits. Self::kCodes has the code of level l at l, or at l + 8 with
// the sign bit set.
template <class Self>
struct Eighths : Integers {
  static constexpr int kWeights = 256;
  static constexpr int field_size(int offset) { return offset == 0 ? 2 : 4; }

  // Returns a step's codes, from the levels and signs of eighth number step / 2.
  static BRAID_INLINE U32 step_codes(int step, U32 levels, U32 signs) {
    return lookup(Self::kCodes, byte_bits<3>(levels, step % 2 * 4) | spread_bits(signs >> step % 2 * 4 & 15, 3));
  }

  // Returns the seven stored sign bits, and an eighth that makes their number even.
  static BRAID_INLINE U32 with_parity(U32 bits) {
    bits &= 0x7f;
    constexpr int kParities = 0x6996;  // bit n is the parity of the nibble n
    return bits | (kParities << 7 >> ((bits ^ bits >> 4) & 15) & 0x80);
  }

  // Returns a group's scale, which is an odd multiple of `unit`.
  static BRAID_INLINE F32 odd_scale(F32 unit, U32 stored) { return unit * to_float(2 * stored + 1); }
};

// The "sign" of a level -1, 0 or 1 is that of an added eighth. Codes count eighths.
template <class Self, int kCentre>
struct OneBit : Eighths<Self> {
  static constexpr int kCodebookSize = 2048, kZero = kCentre;
  static constexpr int8_t kCodes[16] = {kZero - 7, kZero + 1, kZero + 9, 0,         0,        0,
                                        0,         0,         kZero - 9, kZero - 1, kZero + 7};
};

// | d | 32 low index bytes | for each group, 16 bits: 4 times 3 top index bits, a 3-bit scale, the sign |
struct IQ1_S : OneBit<IQ1_S, 16> {
  static constexpr auto kName = "IQ1_S";
  static constexpr int kBytes = 50, kBits = 5;

  static BRAID_INLINE Scales scales(Block block, int index) {
    return {{odd_scale(block.half(0) / 8, block.item<16>(34, index) >> 12 & 7)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 extra = block.item<16>(34, index);
    const U32 entry = block.item<8>(2 + 4 * index, step / 2) | (extra >> step / 2 * 3 & 7) << 8;
    return step_codes(step, gather(block.codebook, entry), -(extra >> 15));
  }
};

// | 32 low index bytes | 32 nibbles: 3 top index bits, the sign | 4 times 16 bits: 4 scales of 3 bits, a nibble of d |
struct IQ1_M : OneBit<IQ1_M, 32> {
  static constexpr auto kName = "IQ1_M";
  static constexpr int kBytes = 56, kBits = 6, kScales = 2;
  static constexpr int field_size(int) { return 4; }

  static BRAID_INLINE Scales scales(Block block, int index) {
    const auto part_of_d = [&](int at) BRAID_LAMBDA { return block.item<4>(48, 4 * at + 3) << 4 * at; };
    const F32 unit = half_to_float(part_of_d(0) | part_of_d(1) | part_of_d(2) | part_of_d(3)) / 8;
    const U32 both = block.item<16>(48, index / 2) >> index % 2 * 6;
    return {{odd_scale(unit, both & 7), odd_scale(unit, both >> 3 & 7)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 extra = block.item<16>(32, index) >> step / 2 * 4;
    const U32 entry = block.item<8>(4 * index, step / 2) | (extra & 7) << 8;
    return step_codes(step, gather(block.codebook, entry), -(extra >> 3 & 1));
  }
};

// The IQ2 formats have three levels, whose codes count eighths of the scale.
template <class Self>
struct TwoBits : Eighths<Self> {
  static constexpr int kBits = 8;
  static constexpr int8_t kCodes[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};

  // Returns the scales of a group's two halves, from the nibbles at `offset`.
  static BRAID_INLINE Scales half_scales(Block block, int offset, int index) {
    const F32 unit = block.half(0) / 8;
    return {{Self::odd_scale(unit, block.item<4>(offset, 2 * index)),
             Self::odd_scale(unit, block.item<4>(offset, 2 * index + 1))}};
  }
};

// | d | for each group, 4 index bytes and a word: 4 times 7 sign bits, a 4-bit scale |
struct IQ2_XXS : TwoBits<IQ2_XXS> {
  static constexpr auto kName = "IQ2_XXS";
  static constexpr int kBytes = 66, kCodebookSize = 256;

  static BRAID_INLINE Scales scales(Block block, int index) {
    return {{odd_scale(block.half(0) / 8, block.word(6 + 8 * index) >> 28)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    return step_codes(step, gather(block.codebook, block.item<8>(2 + 8 * index, step / 2)),
                      with_parity(block.word(6 + 8 * index) >> step / 2 * 7));
  }
};

// | d | 32 times 16 bits: a 9-bit index, 7 sign bits | 16 scale nibbles |
struct IQ2_XS : TwoBits<IQ2_XS> {
  static constexpr auto kName = "IQ2_XS";
  static constexpr int kBytes = 74, kCodebookSize = 512, kScales = 2;

  static BRAID_INLINE Scales scales(Block block, int index) { return half_scales(block, 66, index); }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 both = block.item<16>(2 + 8 * index, step / 2);
    return step_codes(step, gather(block.codebook, both & 511), with_parity(both >> 9));
  }
};

// | d | 32 low index bytes | 32 sign bytes | 32 pairs of top index bits | 16 scale nibbles |
struct IQ2_S : TwoBits<IQ2_S> {
  static constexpr auto kName = "IQ2_S";
  static constexpr int kBytes = 82, kCodebookSize = 1024, kScales = 2;

  static BRAID_INLINE Scales scales(Block block, int index) { return half_scales(block, 74, index); }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 entry = block.item<8>(2 + 4 * index, step / 2) | (block.item<8>(66, index) >> step / 2 * 2 & 3) << 8;
    return step_codes(step, gather(block.codebook, entry), block.item<8>(34 + 4 * index, step / 2));
  }
};

// | d | 64 index bytes | for each group, a word: 4 times 7 sign bits, a 4-bit scale |   Codes are halved.
struct IQ3_XXS : Eighths<IQ3_XXS> {
  static constexpr auto kName = "IQ3_XXS";
  static constexpr int kBytes = 98, kCodebookSize = 256, kBits = 6, kZero = 32;
  static constexpr int8_t kCodes[16] = {34, 38, 42, 46, 50, 54, 58, 63, 30, 26, 22, 18, 14, 10, 6, 1};

  static BRAID_INLINE Scales scales(Block block, int index) {
    return {{odd_scale(block.half(0) / 2, block.word(66 + 4 * index) >> 28)}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 levels = gather(block.codebook, block.item<8>(2 + 8 * index, step)) << step % 2 * 4;
    return step_codes(step, levels, with_parity(block.word(66 + 4 * index) >> step / 2 * 7));
  }
};

// | d | 64 low index bytes | 64 top index bits | 32 sign bytes | 8 scale nibbles |
struct IQ3_S : Eighths<IQ3_S> {
  static constexpr auto kName = "IQ3_S";
  static constexpr int kBytes = 110, kCodebookSize = 512, kBits = 5, kZero = 16;
  static constexpr int8_t kCodes[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

  static BRAID_INLINE Scales scales(Block block, int index) {
    return {{odd_scale(block.half(0), block.item<4>(106, index))}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t index, int step) {
    const U32 entry = block.item<8>(2 + 8 * index, step) | (block.item<8>(66, index) >> step & 1) << 8;
    return step_codes(step, gather(block.codebook, entry) << step % 2 * 4, block.item<8>(74 + 4 * index, step / 2));
  }
};

}  // namespace braid::formats
