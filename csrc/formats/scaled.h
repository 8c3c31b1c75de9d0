// The formats of quantized safetensors: bare codes, under scales that any number of blocks may share.
#pragma once

#include "formats/dense_codes.h"
#include "formats/floats.h"
#include "formats/small_blocks.h"

namespace braid::formats {

// 32 codes of kWidth bits, as a little-endian bit stream.
template <int kWidth>
struct BitStream : Integers {
  static constexpr int kWeights = 32, kBytes = 4 * kWidth;
  static constexpr bool kScaled = true;
  static constexpr bool kCommon = kWidth >= 4;
  static constexpr int field_size(int) { return 4; }

  // Repacks the bit stream as DenseCodes.
  static BRAID_INLINE void prepare(uint8_t* fields) {
    U32 codes[kSteps] = {};
    _Pragma("GCC unroll 32") for (int at = 0; at < 32; ++at) {
      const int word = at * kWidth / 32;
      const int shift = at * kWidth % 32;
      U32 code = Block{fields}.word(4 * word) >> shift;
      if (shift + kWidth > 32) code |= Block{fields}.word(4 * word + 4) << (32 - shift);
      codes[at / 4] |= (code & ((1u << kWidth) - 1)) << at % 4 * 8;
    }
    DenseCodes<kWidth>::write(codes, fields);
  }

  static BRAID_INLINE U32 stored(Block block, int step) { return DenseCodes<kWidth>::read(block, 0, step); }
};

// Unsigned integers of kWidth bits: weight = scale * (code - zero).
template <int kWidth>
struct Int : BitStream<kWidth> {
  static constexpr char kName[] = {'I', 'N', 'T', '0' + kWidth, 0};
  static constexpr int kBits = std::max(kWidth, 4);
  static constexpr bool kHasOffset = true;
  static constexpr uint32_t kShift = kWidth == 8 ? 128 : 0;  // to signed bytes

  static BRAID_INLINE Scales scales(Block block, int) {
    return {{block.scale}, {block.scale * (block.zero - float(kShift))}};
  }
  static BRAID_INLINE U32 codes(Block block, size_t, int step) {
    return Int::stored(block, step) ^ kShift * 0x01010101;
  }
};

// MXFP4's 4-bit floats. Its table holds them doubled, so the scale is halved.
struct FP4 : BitStream<4> {
  static constexpr auto kName = "FP4";
  static constexpr int kBits = MXFP4::kBits, kZero = MXFP4::kZero;

  static BRAID_INLINE Scales scales(Block block, int) { return {{block.scale / 2}}; }
  static BRAID_INLINE U32 codes(Block block, size_t, int step) { return lookup(MXFP4::kCodes, stored(block, step)); }
};

// E4M3 floats. The factor undoes load_e4m3's division by 256.
struct FP8 : Floats<1> {
  static constexpr auto kName = "FP8";
  static constexpr bool kScaled = true;

  static BRAID_INLINE F32 decode(Block block) { return load_e4m3(block.field(0)) * (block.scale * 256); }
};

// Placed in a float32, the bits mean 2^-120 times the number, which is half again as fast on Zen. A scale of 256 or
// more overflows. Small codes are then subnormal: Zen takes those at full speed in a fused product, and Intel's
// processors twenty times as slowly.
struct FP8OnAmd : FP8 {
  static BRAID_INLINE F32 decode(Block block) {
    return fma(F32(U32(load_i8(block.field(0))) << 20 & 0x87f00000), block.scale * 0x1p120f, F32{});
  }
};

}  // namespace braid::formats
