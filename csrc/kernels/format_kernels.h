// The kernels that every format gets from its decoder.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/integer_tile.h"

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
  const uint8_t* from[kPairRows];
  std::copy_n(rows, kPairRows, from);
  for (size_t block = first_block; block < first_block + num_blocks; ++block)
    for (int first = 0; first < kPairRows; first += kLanes, to += Format::kBytes * kLanes) {
      for (int lane = 0; lane < kLanes; ++lane)
        interleave_fields<Format>(from[first + lane] + block * Format::kBytes, lane, to);
      if constexpr (requires { Format::prepare(to); }) Format::prepare(to);
    }
}

template <class Format>
void decode_row(const Layout& layout, const uint8_t* pair, int row, float* out) {
  const int lane = row % kLanes;
  for_blocks<Format>(layout, pair, [&](Block* blocks, int) BRAID_LAMBDA {
    const Block* block = blocks + row / kLanes;
    if constexpr (IntegerFormat<Format>) {
      _Pragma("GCC unroll 1") for (int index = 0; index < Format::kWeights / kGroup; ++index) {
        const Group group = Format::decode(*block, index);
        for (int i = 0; i < kGroup; ++i) {
          const int code = int8_t(group.codes[i / 4][lane] >> i % 4 * 8), half = i * Format::kScales / kGroup;
          *out++ = group.scales[half][lane] * float(code - Format::kZero) - group.offsets[half][lane];
        }
      }
    } else {
      *out++ = Format::decode(*block)[lane];
    }
  });
}

inline constexpr int kPiece = 128;  // columns of float weights that are multiplied at a time

// A piece of each panel in a strip, as the right side of multiply_floats.
template <class Format>
struct StoredPiece {
  static constexpr size_t kColumnBytes = Format::kBytes * kPairRows;
  const Block* first;
  size_t ahead;

  BRAID_INLINE F32 operator()(size_t k, int panel) const {
    return Format::decode(Block{first[panel].bytes + k * kColumnBytes, nullptr, first[panel].scale});
  }
  BRAID_INLINE void prefetch(size_t k, int panel, int count) const {
    BRAID_UNROLL
    for (int each = panel; each < panel + count; each += kPair)
      if (k * kColumnBytes % 64 == 0) __builtin_prefetch(first[each].bytes + k * kColumnBytes + ahead);
  }
};

struct DecodedPiece {
  const F32 (*weights)[kStrip / kLanes];

  BRAID_INLINE F32 operator()(size_t k, int panel) const { return weights[k][panel]; }
  BRAID_INLINE void prefetch(size_t, int, int) const {}
};

// A few tokens meet the weights as they are decoded. For more, a piece is decoded once into the first-level cache.
template <class Format>
void multiply_pieces(const Layout& layout, const uint8_t* strip, int panels, const Tokens& tokens, float* out,
                     size_t stride) {
  Block blocks[kStrip / kLanes];
  const size_t pair_bytes = layout.pair_bytes(), jump = (panels / kPair - 1) * pair_bytes;
  size_t offset = 0;
  for (int first = 0, depth = 0, run_end = 0; first < layout.columns; first += depth) {
    for (int panel = 0; panel < panels; ++panel) {
      if (first == run_end)
        blocks[panel] = open_run<Format>(layout, strip + panel / kPair * pair_bytes + offset, panel % kPair);
      else
        blocks[panel].bytes += depth * StoredPiece<Format>::kColumnBytes;
    }
    if (first == run_end) run_end = std::min(first + layout.run_weights, layout.columns);
    depth = std::min(kPiece, run_end - first);
    const size_t start = blocks[0].bytes - strip, size = depth * StoredPiece<Format>::kColumnBytes;
    offset = start + size;
    // Near its end, a pair asks for the beginning of its successor in the next strip.
    const size_t distance = std::max<size_t>(kPrefetchBytes, size);
    const StoredPiece<Format> weights{blocks, distance + (start + distance >= pair_bytes ? jump : 0)};
    if (tokens.count == 1) {  // the same without the search for a tile, which would show in pieces of 32
      multiply_floats<1>(tokens.floats, 1, first, depth, weights, panels, out, stride, first > 0);
      continue;
    }
    if (tokens.count <= 6) {
      multiply_floats(tokens.floats, tokens.count, first, depth, weights, panels, out, stride, first > 0);
      continue;
    }
    F32 decoded[kPiece][kStrip / kLanes];
    for (int panel = 0; panel < panels; panel += kPair)
      for (int k = 0; k < depth; ++k) {
        decoded[k][panel] = weights(k, panel), decoded[k][panel + 1] = weights(k, panel + 1);
        weights.prefetch(k, panel, kPair);
      }
    multiply_floats(tokens.floats, tokens.count, first, depth, DecodedPiece{decoded}, panels, out, stride, first > 0);
  }
}

template <class Format>
void multiply(const Layout& layout, const uint8_t* strip, int panels, const Tokens& tokens, float* out, size_t stride) {
  if constexpr (IntegerFormat<Format>) {
    for (int panel = 0; panel < panels; panel += kPair)
      multiply_integers<Format>(layout, strip + panel * kLanes * layout.row_bytes, tokens, out + panel * kLanes,
                                stride);
  } else {
    multiply_pieces<Format>(layout, strip, panels, tokens, out, stride);
  }
}

}  // namespace detail

template <class... Formats>
inline constexpr FormatKernels kKernelsOf[sizeof...(Formats)] = {
    {Formats::kName, Formats::kWeights, Formats::kBytes, Formats::kCodebookSize, Formats::kScaled, kHasZeros<Formats>,
     detail::interleave<Formats>, detail::decode_row<Formats>, detail::multiply<Formats>}...};

}  // namespace braid
