// The integer microkernel, shared by all formats that decode to a Group.
//
// Several tokens meet two panels at once, so that each activation is broadcast half as often. Every output takes its
// groups in order and by the same arithmetic, so the number of tokens never shows in the result.
#pragma once

#include "formats/layout.h"
#include "kernels/matrix.h"

namespace braid {

using GroupPair = Group[kPair];
using SumPair = F32[kPair];

// All that a product needs to know of a format. Formats with the same arithmetic share their code.
struct Arithmetic {
  int bits, scales;
  bool has_offset;
};

// What the 16-bit sums take from each code (see InputGroup). 4-bit codes fit as they are.
template <class Format>
inline constexpr int kCentre = Format::kBits == 5   ? 16
                               : Format::kBits == 6 ? 32
                                                    : 0;

template <class Format>
inline constexpr Arithmetic kArithmeticOf{Format::kBits, Format::kScales,
                                          Format::kHasOffset || Format::kZero != kCentre<Format>};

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

// Adds one group's share of the products of kPanels panels with kTokens tokens to sums[token * kPanels + panel].
template <Arithmetic kHow, int kPanels, int kTokens>
BRAID_INLINE void add_group(F32* sums, const Group* weights, const InputGroup* const* inputs) {
  constexpr int kParts = kHow.bits == 6 ? 2 : kHow.scales, kSteps = kGroup / 4 / kParts, kSums = kPanels * kTokens;
  BRAID_UNROLL
  for (int part = 0; part < kParts; ++part) {
    U32 totals[kSums];
    BRAID_UNROLL
    for (int at = 0; at < kSums; ++at) {
      const InputGroup& input = *inputs[at / kPanels];
      totals[at] = kHow.bits == 5   ? splat_word(input.less_16)
                   : kHow.bits == 6 ? splat_word(input.less_32[part])
                                    : U32{};
    }
    BRAID_UNROLL
    for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      BRAID_UNROLL
      for (int at = 0; at < kSums; ++at) {
        const U32 codes = weights[at % kPanels].codes[step],
                  values = splat_word(inputs[at / kPanels]->codes + 4 * step);
        totals[at] =
            opaque(kHow.bits == 8 ? totals[at] + U32(dot_signed(codes, values)) : dot_pairs(totals[at], codes, values));
      }
    }
    BRAID_UNROLL
    for (int at = 0; at < kSums; ++at) {
      const F32 scale = weights[at % kPanels].scales[part % kHow.scales] * inputs[at / kPanels]->scale;
      sums[at] = fma(to_float(kHow.bits == 8 ? I32(totals[at]) : add_pairs(totals[at])), scale, sums[at]);
    }
  }
  BRAID_UNROLL
  for (int half = 0; half < kHow.has_offset * kHow.scales; ++half) {
    BRAID_UNROLL
    for (int at = 0; at < kSums; ++at)
      sums[at] = fma(weights[at % kPanels].offsets[half], splat(inputs[at / kPanels]->negated_sums[half]), sums[at]);
  }
}

// Asks for a range of memory a few lines at a time. In one burst, the requests would hold the arithmetic up.
struct Upcoming {
  const uint8_t *next, *end;
  size_t step;

  BRAID_INLINE void request() {
    for (const uint8_t* stop = std::min(next + step, end); next < stop; next += 64) __builtin_prefetch(next);
  }
};

// The same for any number of tokens, and for several groups from number `first` on that are already decoded.
template <Arithmetic kHow, int kTokens = 3>
BRAID_INLINE void add_tiles(SumPair* sums, const GroupPair* weights, int num_groups, const InputGroup* const* tokens,
                            int num_tokens, size_t first, Upcoming upcoming) {
  for (; num_tokens >= kTokens && (num_tokens != kTokens + 1 || kTokens <= 2);
       num_tokens -= kTokens, tokens += kTokens, sums += kTokens) {
    F32 tile[kTokens * kPair];
    const InputGroup* inputs[kTokens];
    BRAID_UNROLL
    for (int at = 0; at < kTokens * kPair; ++at)
      tile[at] = sums[at / kPair][at % kPair], inputs[at / kPair] = tokens[at / kPair] + first;
    _Pragma("GCC unroll 1") for (int group = 0; group < num_groups; ++group) {
      upcoming.request();
      add_group<kHow, kPair, kTokens>(tile, weights[group], inputs);
      BRAID_UNROLL
      for (const InputGroup*& input : inputs) ++input;
    }
    BRAID_UNROLL
    for (int at = 0; at < kTokens * kPair; ++at) sums[at / kPair][at % kPair] = tile[at];
  }
  if constexpr (kTokens > 2)
    add_tiles<kHow, kTokens - 1>(sums, weights, num_groups, tokens, num_tokens, first, upcoming);
}

template <Arithmetic kHow>
[[gnu::noinline]] void add_groups(SumPair* sums, const GroupPair* weights, int num_groups, const Tokens& tokens,
                                  size_t first, const uint8_t* ahead, unsigned size) {
  const unsigned num_steps = ceil_div(tokens.count, 3) * num_groups;
  add_tiles<kHow>(sums, weights, num_groups, tokens.groups, tokens.count, first,
                  {ahead, ahead + size, ceil_div(size, num_steps)});
}

// Calls visit(panel, group, the number of its block's first group, its index in the block) for each group of a pair in
// the order of memory, and may ask for the bytes ahead.
template <class Format, bool kPrefetches, class Visit>
BRAID_INLINE void for_groups(const Layout& layout, const uint8_t* pair, Visit visit) {
  constexpr int kGroups = Format::kWeights / kGroup, kShare = Format::kBytes * kLanes / kGroups + 24 * Format::kScaled;
  constexpr int kAhead = kPrefetchBytes + Format::kBytes * kLanes / 2;  // a block is not read in order
  const auto visit_block = [&](int panel, Block block, unsigned column) BRAID_LAMBDA {
    BRAID_UNROLL
    for (int index = 0; index < kGroups; ++index) {
      BRAID_UNROLL
      for (int line = round_up(index * kShare, 64); kPrefetches && line < (index + 1) * kShare; line += 64)
        __builtin_prefetch(block.bytes + kAhead + line);
      if (index % 2 == 0) block.bytes = opaque(block.bytes);
      visit(panel, decode_centred<Format>(block, index), size_t(column / kGroup), index);
    }
  };
  for_blocks<Format>(layout, pair, [&](const Block* blocks, unsigned column) BRAID_LAMBDA {
    if constexpr (kGroups == 1) {
      visit_block(0, blocks[0], column), visit_block(1, blocks[1], column);
    } else {  // twice the code would not fit the processor's cache of decoded instructions
      _Pragma("GCC unroll 1") for (int panel = 0; panel < kPair; ++panel)
          visit_block(panel, {blocks[0].bytes + panel * Format::kBytes * kLanes, layout.codebook}, column);
    }
  });
}

// out[token][0 .. kPair * kLanes) = the products of two panels with each token. One token meets each group in the
// registers. For more, a few groups at a time are decoded into the first-level cache.
template <class Format>
void multiply_integers(const Layout& layout, const uint8_t* pair, const Tokens& tokens, float* out, size_t stride) {
  constexpr Arithmetic kHow = kArithmeticOf<Format>;
  if (tokens.count == 1) {
    constexpr int kGroups = Format::kWeights / kGroup;
    F32 sums{}, others{};
    const InputGroup* token = tokens.groups[0];
    for_groups<Format, true>(layout, pair, [&](int, const Group& weights, size_t first, int index) BRAID_LAMBDA {
      const InputGroup* input = token + first + index;
      add_group<kHow, 1, 1>(&sums, &weights, &input);
      sums = opaque(sums);
      if (index == kGroups - 1) std::swap(sums, others);
    });
    return store(out, sums), store(out + kLanes, others);
  }
  constexpr size_t kChunk = 8;
  const size_t num_groups = layout.columns / kGroup;
  SumPair sums[kMaxTokens];
  GroupPair decoded[kChunk];
  std::memset(sums, 0, tokens.count * sizeof(SumPair));
  const size_t group_bytes = ceil_div(layout.pair_bytes(), num_groups);
  for_groups<Format, false>(layout, pair, [&](int panel, const Group& weights, size_t first, int index) BRAID_LAMBDA {
    const size_t place = Format::kWeights == kChunk * kGroup ? index : (first + index) % kChunk;
    Group& kept = decoded[place][panel];  // takes only the fields in use
    BRAID_UNROLL
    for (int step = 0; step < kGroup / 4; ++step) kept.codes[step] = weights.codes[step];
    BRAID_UNROLL
    for (int half = 0; half < kHow.scales; ++half) {
      kept.scales[half] = weights.scales[half];
      if constexpr (kHow.has_offset) kept.offsets[half] = weights.offsets[half];
    }
    const bool ends_block = index == Format::kWeights / kGroup - 1;
    if (ends_block && panel == kPair - 1 && (place == kChunk - 1 || first + index + 1 == num_groups))
      add_groups<kHow>(sums, decoded, int(place + 1), tokens, first + index - place,
                       pair + (first + index - place + kChunk) * group_bytes + kPrefetchBytes / 2,
                       unsigned((place + 1) * group_bytes));
  });
  for (int token = 0; token < tokens.count; ++token) std::memcpy(out + token * stride, sums[token], sizeof(SumPair));
}

}  // namespace braid
