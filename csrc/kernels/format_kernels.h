// The kernels that every format gets from its decoder.
#pragma once

#include <array>
#include <bit>

#include "kernels/float_tile.h"
#include "kernels/integer_product.h"

namespace braid {
namespace detail {

template <class Format, int kOffset = 0>
BRAID_INLINE void interleave_fields(const uint8_t* block, int lane, uint8_t* to) {
  if constexpr (kOffset < Format::kBytes) {
    constexpr int kSize = Format::field_size(kOffset);
    std::memcpy(to + kOffset * kLanes + lane * kSize, block + kOffset, kSize);
    interleave_fields<Format, kOffset + kSize>(block, lane, to);
  }
}

template <class Format>
void interleave(const uint8_t* const* rows, size_t first_block, size_t num_blocks, uint8_t* to) {
  const uint8_t* from[kLanes];
  std::copy_n(rows, kLanes, from);
  for (size_t block = first_block; block < first_block + num_blocks; ++block, to += Format::kBytes * kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) interleave_fields<Format>(from[lane] + block * Format::kBytes, lane, to);
    if constexpr (requires { Format::prepare(to); }) Format::prepare(to);
  }
}

template <class Format>
void decode_row(const Layout& layout, const uint8_t* panel, int lane, float* out) {
  for_blocks<Format, 1>(layout, {panel}, Format::kWeights, [&](const auto& blocks, int, int) BRAID_LAMBDA {
    if constexpr (IntegerFormat<Format>) {
      BRAID_ROLLED
      for (int index = 0; index < Format::kWeights / kGroup; ++index) {
        const Scales group = Format::scales(blocks[0], index);
        BRAID_ROLLED
        for (int step = 0; step < kSteps; ++step) {
          const int half = step * Format::kScales / kSteps;
          for (const int8_t code : std::bit_cast<std::array<int8_t, 4>>(+Format::codes(blocks[0], index, step)[lane]))
            *out++ = group.scales[half][lane] * float(code - Format::kZero) - group.offsets[half][lane];
        }
      }
    } else {
      *out++ = Format::decode(blocks[0])[lane];
    }
  });
}

inline constexpr int kPiece = 128;  // columns of float weights that are multiplied at a time

// A piece of each panel in a band, as the right side of multiply_floats.
template <class Format>
struct StoredPiece {
  static constexpr size_t kColumnBytes = Format::kBytes * kLanes;
  const Blocks<Format, kBand>& first;
  size_t ahead;

  BRAID_INLINE F32 operator()(size_t k, int panel) const {
    Block block = first[panel];
    block.bytes += k * kColumnBytes;
    return Format::decode(block);
  }
  // The panels take turns.
  BRAID_INLINE void prefetch(size_t k, int panel, int count) const {
    BRAID_UNROLL
    for (size_t line = 0; line < count * kColumnBytes; line += 64)
      __builtin_prefetch(first.band[panel + k % count] + k * kColumnBytes + ahead + line);
  }
};

struct DecodedPiece {
  const F32 (*weights)[kBand];

  BRAID_INLINE F32 operator()(size_t k, int panel) const { return weights[k][panel]; }
  BRAID_INLINE void prefetch(size_t, int, int) const {}
};

// A few tokens meet the weights as they are decoded. For more, a piece is decoded once into the first-level cache.
template <class Format>
void multiply_pieces(const Layout& layout, Band band, int panels, const Tokens& tokens, float* out, size_t stride) {
  for_blocks<Format, kBand>(layout, band, kPiece, [&](const auto& blocks, int first, int depth) BRAID_LAMBDA {
    const StoredPiece<Format> weights{blocks,
                                      tokens.count <= 2 ? layout.ahead : size_t{kPiece * Format::kBytes * kLanes}};
    if (tokens.count == 1)  // the same without the search for a tile, which would show in pieces of 32
      return multiply_floats<1>(tokens.floats, 1, first, depth, weights, panels, out, stride, first > 0);
    if (tokens.count <= 6)
      return multiply_floats(tokens.floats, tokens.count, first, depth, weights, panels, out, stride, first > 0);
    F32 decoded[kPiece][kBand];
    for (int k = 0; k < depth; ++k) {
      BRAID_UNROLL
      for (int panel = 0; panel < kBand; ++panel) decoded[k][panel] = weights(k, panel);
      weights.prefetch(k, 0, kBand);
    }
    multiply_floats(tokens.floats, tokens.count, first, depth, DecodedPiece{decoded}, panels, out, stride, first > 0);
  });
}

template <class Format>
void multiply(const Layout& layout, Band band, int panels, const Tokens& tokens, float* out, size_t stride) {
  if constexpr (IntegerFormat<Format>)
    multiply_integers<Format>(layout, band, tokens, out, stride);
  else
    multiply_pieces<Format>(layout, band, panels, tokens, out, stride);
}

}  // namespace detail

template <class... Formats>
inline constexpr FormatKernels kKernelsOf[sizeof...(Formats)] = {
    {Formats::kName, Formats::kWeights, Formats::kBytes, Formats::kCodebookSize, Formats::kScaled, kHasZeros<Formats>,
     detail::interleave<Formats>, detail::decode_row<Formats>, detail::multiply<Formats>}...};

}  // namespace braid
