// The integer microkernel, shared by all quantized formats.
#pragma once

#include "kernels/activations.h"

namespace braid {

// What the 16-bit sums take from each code (see InputGroup). 4-bit codes fit as they are.
template <class Format>
inline constexpr int kCentre = Format::kBits == 5   ? 16
                               : Format::kBits == 6 ? 32
                                                    : 0;

template <class Format>
inline constexpr bool kNeedsOffset = Format::kHasOffset || Format::kZero != kCentre<Format>;

// Decodes a group as weight = scale * (code - kCentre) - offset.
template <class Format>
BRAID_INLINE Group decode_centred(Block block, int index) {
  static_assert(Format::kScales == (Format::kBits == 6 ? 2 : 1) && !(Format::kScales == 2 && kNeedsOffset<Format>));
  Group group = Format::decode(block, index);
  if constexpr (Format::kZero != kCentre<Format>) {
    const F32 shift = group.scales[0] * float(Format::kZero - kCentre<Format>);
    group.offset = Format::kHasOffset ? group.offset + shift : shift;
  }
  return group;
}

// Adds one group's share of a token's product to the sums of a panel's rows.
template <class Format>
BRAID_INLINE F32 add_group(F32 sums, const Group& weights, const InputGroup& input) {
  constexpr int kSteps = kGroup / 4 / Format::kScales;
  BRAID_UNROLL
  for (int part = 0; part < Format::kScales; ++part) {
    I32 total{};
    U32 pairs = Format::kBits == 5   ? splat_word(input.less_16)
                : Format::kBits == 6 ? splat_word(input.less_32[part])
                                     : U32{};
    BRAID_UNROLL
    for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const U32 inputs = splat_word(input.codes + 4 * step);
      if constexpr (Format::kBits == 8)
        total += dot_signed(weights.codes[step], inputs);
      else
        pairs = dot_pairs(pairs, weights.codes[step], inputs);
    }
    if constexpr (Format::kBits != 8) total = add_pairs(pairs);
    sums = fma(to_float(total), weights.scales[part] * input.scale, sums);
  }
  if constexpr (kNeedsOffset<Format>) sums = fma(weights.offset, splat(input.negated_sum), sums);
  return sums;
}

// Calls visit(group, index) for each group along a panel, and asks for the bytes ahead.
template <class Format, class Visit>
BRAID_INLINE void for_groups(const uint8_t* panel, int columns, Visit visit) {
  constexpr int kGroups = Format::kWeights / kGroup, kGroupBytes = Format::kBytes * kLanes / kGroups;
  for (int first = 0; first < columns / kGroup; first += kGroups, panel += Format::kBytes * kLanes) {
    BRAID_UNROLL
    for (int index = 0; index < kGroups; ++index) {
      BRAID_UNROLL
      for (int line = round_up(index * kGroupBytes, 64); line < (index + 1) * kGroupBytes; line += 64)
        __builtin_prefetch(panel + kPrefetchBytes + line);
      visit(decode_centred<Format>(Block{panel}, index), first + index);
    }
  }
}

// out[token][lane] = the product of a panel with each token. A group is decoded into registers once, and then meets
// every token; the sums wait in the first-level cache.
template <class Format>
void multiply_integers(const uint8_t* panel, int columns, const InputGroup* const* tokens, int num_tokens, float* out,
                       size_t stride) {
  if (num_tokens == 1) {
    F32 sums{};
    const InputGroup* token = tokens[0];
    for_groups<Format>(panel, columns, [&](const Group& weights, int index) BRAID_LAMBDA {
      sums = add_group<Format>(sums, weights, token[index]);
    });
    return store(out, sums);
  }
  F32 sums[64];
  std::fill_n(sums, num_tokens, F32{});
  for_groups<Format>(panel, columns, [&](const Group& weights, int index) BRAID_LAMBDA {
    for (int token = 0; token < num_tokens; ++token)
      sums[token] = add_group<Format>(sums[token], weights, tokens[token][index]);
  });
  for (int token = 0; token < num_tokens; ++token) store(out + token * stride, sums[token]);
}

}  // namespace braid
