// The formats of quantized safetensors: bare codes, under scales that any number of blocks may share.
#pragma once

#include "formats/floats.h"
#include "formats/small_blocks.h"

namespace braid::formats {

// 32 codes of kWidth bits, as a little-endian bit stream.
template <int kWidth>
struct BitStream : Integers {
  static constexpr int kWeights = 32, kBytes = 4 * kWidth;
  static constexpr bool kScaled = true;
  static constexpr int field_size(int) { return 4; }

  // Once prepared, byte j of a word has fields of codes j, j + 4, and so on. Third bits have the last word to
  // themselves.
  static constexpr int kField = kWidth == 3 ? 2 : kWidth, kFields = 8 / kField;

  static BRAID_INLINE void prepare(uint8_t* fields) {
    U32 words[kWidth] = {};
    _Pragma("GCC unroll 32") for (int at = 0; at < 32; ++at) {
      const int word = at * kWidth / 32, shift = at * kWidth % 32, step = at / 4, byte = at % 4 * 8;
      U32 code = Block{fields}.word(4 * word) >> shift;
      if (shift + kWidth > 32) code |= Block{fields}.word(4 * word + 4) << (32 - shift);
      words[step / kFields] |= (code & ((1u << kField) - 1)) << (byte + step % kFields * kField);
      if constexpr (kWidth == 3) words[2] |= (code >> 2 & 1) << (byte + step);
    }
    std::memcpy(fields, words, sizeof words);
  }

  static BRAID_INLINE U32 codes(Block block, int step) {
    const U32 low = byte_bits<kField>(block.word(step / kFields * 4), step % kFields * kField);
    return kWidth == 3 ? low | byte_bits<1>(block.word(8), step, 2) : low;
  }
};

// scale * (code - zero)
template <int kWidth>
struct Int : BitStream<kWidth> {
  static constexpr char kName[] = {'I', 'N', 'T', '0' + kWidth, 0};
  static constexpr int kBits = std::max(kWidth, 4);
  static constexpr bool kHasOffset = true;

  static BRAID_INLINE Group decode(Block block, int) {
    constexpr uint32_t kShift = kWidth == 8 ? 128 : 0;  // to signed bytes
    Group group{.scales = {block.scale}, .offsets = {block.scale * (block.zero - float(kShift))}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] = Int::codes(block, step) ^ kShift * 0x01010101;
    return group;
  }
};

struct FP4 : BitStream<4> {
  static constexpr auto kName = "FP4";
  static constexpr int kBits = MXFP4::kBits, kZero = MXFP4::kZero;

  static BRAID_INLINE Group decode(Block block, int) {
    Group group{.scales = {block.scale / 2}};
    BRAID_UNROLL
    for (int step = 0; step < 8; ++step) group.codes[step] = lookup(MXFP4::kCodes, codes(block, step));
    return group;
  }
};

struct FP8 : Floats<1> {
  static constexpr auto kName = "FP8";
  static constexpr bool kScaled = true;

  // Placed in a float32, the bits mean 2^-120 times the number, which is half again as fast as load_e4m3. A scale of
  // 256 or more overflows. Zen is slow on subnormal codes in a plain product, but not in a fused one.
  static BRAID_INLINE F32 decode(Block block) {
    return fma(F32(U32(load_i8(block.field(0))) << 20 & 0x87f00000), block.scale * 0x1p120f, F32{});
  }
};

}  // namespace braid::formats
