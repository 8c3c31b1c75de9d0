// The integer microkernel, shared by all formats that decode to a Group.
#pragma once

#include "formats/layout.h"
#include "kernels/matrix.h"

namespace braid {

// What the 16-bit sums take from each code (see InputGroup). 4-bit codes fit as they are.
template <class Format>
inline constexpr int kCentre = Format::kBits == 5   ? 16
                               : Format::kBits == 6 ? 32
                                                    : 0;

template <class Format>
inline constexpr bool kNeedsOffset = Format::kHasOffset || Format::kZero != kCentre<Format>;

// Decodes a group as weight = scale * (code - kCentre) - offsets[0], less offsets[1] too in its second half.
template <class Format>
BRAID_INLINE Group decode_centred(Block block, int index) {
  static_assert(Format::kBits != 5 || Format::kScales == 1);
  Group group = Format::decode(block, index);
  if constexpr (Format::kZero != kCentre<Format>) {
    BRAID_UNROLL
    for (int half = 0; half < Format::kScales; ++half) {
      const F32 shift = group.scales[half] * float(Format::kZero - kCentre<Format>);
      group.offsets[half] = Format::kHasOffset ? group.offsets[half] + shift : shift;
    }
  }
  if constexpr (Format::kScales == 2) group.offsets[1] -= group.offsets[0];
  return group;
}

// Adds one group's share of a token's product to the sums of a panel's rows.
template <class Format>
BRAID_INLINE F32 add_group(F32 sums, const Group& weights, const InputGroup& input) {
  constexpr int kParts = Format::kBits == 6 ? 2 : Format::kScales, kSteps = kGroup / 4 / kParts;
  BRAID_UNROLL
  for (int part = 0; part < kParts; ++part) {
    I32 total{};
    U32 pairs = Format::kBits == 5   ? splat_word(input.less_16)
                : Format::kBits == 6 ? splat_word(input.less_32[part])
                                     : U32{};
    BRAID_UNROLL
    for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const U32 inputs = splat_word(input.codes + 4 * step);
      if constexpr (Format::kBits == 8)
        total = opaque(total + dot_signed(weights.codes[step], inputs));
      else
        pairs = opaque(dot_pairs(pairs, weights.codes[step], inputs));
    }
    if constexpr (Format::kBits != 8) total = add_pairs(pairs);
    sums = fma(to_float(total), weights.scales[part % Format::kScales] * input.scale, sums);
  }
  BRAID_UNROLL
  for (int half = 0; half < kNeedsOffset<Format> * Format::kScales; ++half)
    sums = fma(weights.offsets[half], splat(input.negated_sums[half]), sums);
  return sums;
}

// Calls visit(group, index) for each group along a panel, and asks for the bytes ahead.
template <class Format, class Visit>
BRAID_INLINE void for_groups(const Layout& layout, const uint8_t* panel, Visit visit) {
  constexpr int kGroups = Format::kWeights / kGroup, kGroupBytes = Format::kBytes * kLanes / kGroups;
  for_blocks<Format>(layout, panel, [&](Block block, unsigned column) BRAID_LAMBDA {
    BRAID_UNROLL
    for (int index = 0; index < kGroups; ++index) {
      BRAID_UNROLL
      for (int line = round_up(index * kGroupBytes, 64); line < (index + 1) * kGroupBytes + Format::kScaled; line += 64)
        __builtin_prefetch(block.bytes + kPrefetchBytes + line);
      if (index % 2 == 0) block.bytes = opaque(block.bytes);
      visit(decode_centred<Format>(block, index), size_t(column / kGroup) + index);
    }
  });
}

// out[token][lane] = the product of a panel with each token. A group is decoded into registers once, and then meets
// every token; the sums wait in the first-level cache.
template <class Format>
void multiply_integers(const Layout& layout, const uint8_t* panel, const Tokens& tokens, float* out, size_t stride) {
  const int count = tokens.count;
  const InputGroup* const* groups = tokens.groups;
  if (count == 1) {
    F32 sums{};
    const InputGroup* token = groups[0];
    for_groups<Format>(layout, panel, [&](const Group& weights, size_t index) BRAID_LAMBDA {
      sums = opaque(add_group<Format>(sums, weights, token[index]));
    });
    return store(out, sums);
  }
  F32 sums[kMaxTokens];
  std::fill_n(sums, count, F32{});
  for_groups<Format>(layout, panel, [&](const Group& weights, size_t index) BRAID_LAMBDA {
    for (int token = 0; token < count; ++token)
      sums[token] = add_group<Format>(sums[token], weights, groups[token][index]);
  });
  for (int token = 0; token < count; ++token) store(out + token * stride, sums[token]);
}

}  // namespace braid
