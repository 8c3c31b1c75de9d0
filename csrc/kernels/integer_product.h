// The product of a band of quantized weights with any number of tokens.
#pragma once

#include "kernels/integer_tile.h"
#include "kernels/matrix.h"

namespace braid {

inline constexpr int kPairs = kBand / kPair;
inline constexpr int kTileTokens = kRegisters / 16 * 3;  // whose integer and float sums about fill the registers
inline constexpr int kChunkGroups = 8;                   // groups that are decoded ahead of many tokens

using PairSums = F32[kPair];

// Calls visit(pair, codes_of, factors, the group's number) for each group of each pair, in the order of memory. Only
// the scales of a block are unrolled: more code would not fit the processor's cache of decoded instructions.
template <class Format, bool kPrefetches, class Visit>
BRAID_INLINE void for_groups(const Layout& layout, Band band, Visit visit) {
  constexpr size_t kGroups = Format::kWeights / kGroup;
  constexpr size_t kShare = Format::kBytes * kLanes / kGroups;  // the bytes of a panel that each group prefetches
  // A format that is not common may read its block in any order, so it prefetches a whole block further.
  const size_t ahead = layout.ahead + (Format::kCommon ? 0 : Format::kBytes * kLanes);
  for_blocks<Format, kBand>(layout, band, Format::kWeights, [&](const auto& blocks, unsigned column, int) BRAID_LAMBDA {
    Factors<kArithmeticOf<Format>> factors[kGroups][kBand];
    // The factors of a block with several groups are read beforehand, and those of a lone group with its pair. With
    // `if constexpr` here, GCC 12 allocates the registers of multiply_few differently.
    if (kGroups > 1) {
      BRAID_ROLLED
      for (size_t panel = 0; panel < kBand; ++panel) {
        BRAID_UNROLL
        for (size_t index = 0; index < kGroups; ++index)
          factors[index][panel].template read<Format>(blocks[panel], index);
      }
    }
    BRAID_ROLLED
    for (size_t index = 0; index < kGroups; ++index) {
      BRAID_ROLLED
      for (size_t pair = 0; pair < kPairs; ++pair) {
        const Block both[kPair] = {blocks[pair * kPair], blocks[pair * kPair + 1]};
        auto* own = factors[index] + (kGroups > 1 ? pair * kPair : 0);
        BRAID_UNROLL
        for (int panel = 0; panel < kPair; ++panel) {
          if constexpr (kGroups == 1) own[panel].template read<Format>(both[panel], 0);
          if constexpr (kPrefetches) {
            BRAID_UNROLL
            for (size_t line = 0; line < kShare; line += 64)
              __builtin_prefetch(both[panel].bytes + index * kShare + ahead + line);
          }
        }
        visit(
            pair, [&](int panel, int step) BRAID_LAMBDA { return Format::codes(both[panel], index, step); }, own,
            column / kGroup + index);
      }
    }
  });
}

// Multiplies a band with a few tokens, which meet the weights in the registers as they are decoded.
template <class Format, int kTokens>
[[gnu::noinline]] void multiply_few(const Layout& layout, Band band, const InputGroup* const* tokens, float* out,
                                    size_t stride) {
  PairSums sums[kPairs][kTokens] = {};
  const InputGroup* inputs[kTokens];
  std::copy_n(tokens, kTokens, inputs);
  for_groups<Format, true>(layout, band, [&](size_t pair, auto codes_of, auto* factors, size_t) BRAID_LAMBDA {
    BRAID_UNROLL
    for (const InputGroup*& input : inputs)
      if (kTokens > 1) input = opaque(input);  // or the activations would be kept, in memory, for the next pair
    add_group<kTokens>(sums[pair], codes_of, factors, inputs);
    BRAID_UNROLL
    for (const InputGroup*& input : inputs) input += pair == kPairs - 1 ? 1 : 0;  // the last pair ends the group
  });
  for (int token = 0; token < kTokens; ++token)
    for (int pair = 0; pair < kPairs; ++pair)
      std::memcpy(out + token * stride + pair * kPair * kLanes, sums[pair][token], sizeof(PairSums));
}

// One group of a pair's weights, in the form that add_group takes.
template <Arithmetic kHow>
struct DecodedGroup {
  U32 codes[kSteps][kPair];
  Factors<kHow> factors[kPair];
};

// Asks for a range of both panels a few lines at a time. In one burst, the requests would hold the arithmetic up.
struct Upcoming {
  Band next;
  const uint8_t* end;
  size_t step;  // the bytes of each request

  BRAID_INLINE void request() {
    const uint8_t* stop = std::min(next.first + step, end);
    for (; next.first < stop; next.first += 64) {
      __builtin_prefetch(next[0]);
      __builtin_prefetch(next[1]);
    }
  }
};

// Takes two or more tokens through a pair's decoded groups, which begin with number `first`.
template <Arithmetic kHow, int kTokens = kTileTokens>
[[gnu::noinline]] void add_tiles(PairSums* sums, std::span<const DecodedGroup<kHow>> groups, size_t first,
                                 std::span<const InputGroup* const> tokens, Upcoming upcoming) {
  // No tile takes a single token, so one that would leave a single token over gives way to smaller tiles.
  while (tokens.size() >= kTokens && (tokens.size() != kTokens + 1 || kTokens == 2)) {
    PairSums tile[kTokens];
    const InputGroup* inputs[kTokens];
    BRAID_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      tile[token][0] = sums[token][0];
      tile[token][1] = sums[token][1];
      inputs[token] = tokens[token] + first;
    }
    BRAID_ROLLED
    for (const DecodedGroup<kHow>& group : groups) {
      upcoming.request();
      add_group<kTokens>(
          tile, [&](int panel, int step) BRAID_LAMBDA { return group.codes[step][panel]; }, group.factors, inputs);
      BRAID_UNROLL
      for (const InputGroup*& input : inputs) ++input;
    }
    BRAID_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      sums[token][0] = tile[token][0];
      sums[token][1] = tile[token][1];
    }
    tokens = tokens.subspan(kTokens);
    sums += kTokens;
  }
  if constexpr (kTokens > 2)
    if (!tokens.empty()) add_tiles<kHow, kTokens - 1>(sums, groups, first, tokens, upcoming);
}

// Multiplies a band with many tokens. A chunk of weights at a time is decoded into the first-level cache.
template <class Format>
void multiply_many(const Layout& layout, Band band, const Tokens& tokens, float* out, size_t stride) {
  constexpr Arithmetic kHow = kArithmeticOf<Format>;
  const size_t num_groups = layout.columns / kGroup;
  const size_t count = tokens.count;
  const size_t group_bytes = ceil_div(layout.panel_bytes(), num_groups);
  // The tiles of tokens share the prefetching of the next chunk between them.
  const size_t step = ceil_div(group_bytes, ceil_div(count, kTileTokens));
  PairSums sums[kPairs][kMaxTokens];
  for (auto& pair_sums : sums) std::memset(pair_sums, 0, count * sizeof(PairSums));
  DecodedGroup<kHow> decoded[kPairs][kChunkGroups];
  for_groups<Format, false>(layout, band, [&](size_t pair, auto codes_of, auto* factors, size_t number) BRAID_LAMBDA {
    const size_t place = number % kChunkGroups;
    const size_t first = number - place;
    DecodedGroup<kHow>& group = decoded[pair][place];
    BRAID_UNROLL
    for (int panel = 0; panel < kPair; ++panel) {
      U32 codes[kSteps];
      BRAID_UNROLL
      for (int at = 0; at < kSteps; ++at) codes[at] = codes_of(panel, at);
      BRAID_UNROLL
      for (int at = 0; at < kSteps; ++at) group.codes[at][panel] = codes[at];
      group.factors[panel] = factors[panel];
    }
    if (place < kChunkGroups - 1 && number + 1 < num_groups) return;  // the chunk has more groups to come
    const uint8_t* ahead = band[pair * kPair] + (first + kChunkGroups) * group_bytes + 64;
    add_tiles<kHow>(sums[pair], {decoded[pair], place + 1}, first, {tokens.groups, count},
                    {{ahead, band.stride}, ahead + (place + 1) * group_bytes, step});
  });
  for (size_t token = 0; token < count; ++token)
    for (int pair = 0; pair < kPairs; ++pair)
      std::memcpy(out + token * stride + pair * kPair * kLanes, sums[pair][token], sizeof(PairSums));
}

// Sets out[token][0 .. kBandRows) to the products of a band with each token. Up to kFew tokens have a kernel for their
// exact number.
template <class Format, int kFew = Format::kCommon && kTuned ? 4 : 1>
void multiply_integers(const Layout& layout, Band band, const Tokens& tokens, float* out, size_t stride) {
  if (tokens.count == kFew) {
    multiply_few<Format, kFew>(layout, band, tokens.groups, out, stride);
  } else if constexpr (kFew > 1) {
    multiply_integers<Format, kFew - 1>(layout, band, tokens, out, stride);
  } else {
    multiply_many<Format>(layout, band, tokens, out, stride);
  }
}

}  // namespace braid
