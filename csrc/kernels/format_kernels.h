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
  const uint8_t* from[kLanes];
  std::copy_n(rows, kLanes, from);
  for (size_t block = first_block; block < first_block + num_blocks; ++block, to += Format::kBytes * kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) interleave_fields<Format>(from[lane] + block * Format::kBytes, lane, to);
    if constexpr (requires { Format::prepare(to); }) Format::prepare(to);
  }
}

template <class Format>
void decode_row(const Layout& layout, const uint8_t* panel, int lane, float* out) {
  for_blocks<Format>(layout, panel, [&](Block block, int) BRAID_LAMBDA {
    if constexpr (IntegerFormat<Format>) {
      _Pragma("GCC unroll 1") for (int index = 0; index < Format::kWeights / kGroup; ++index) {
        const Group group = Format::decode(block, index);
        for (int i = 0; i < kGroup; ++i) {
          const int code = int8_t(group.codes[i / 4][lane] >> i % 4 * 8), half = i * Format::kScales / kGroup;
          *out++ = group.scales[half][lane] * float(code - Format::kZero) - group.offsets[half][lane];
        }
      }
    } else {
      *out++ = Format::decode(block)[lane];
    }
  });
}

inline constexpr int kPiece = 128;  // columns of float weights that are multiplied at a time

// A piece of each panel in a strip, as the right side of multiply_floats.
template <class Format>
struct StoredPiece {
  static constexpr size_t kColumnBytes = Format::kBytes * kLanes;
  const Block* first;
  ptrdiff_t ahead;

  BRAID_INLINE F32 operator()(size_t k, int panel) const {
    return Format::decode(Block{first[panel].bytes + k * kColumnBytes, nullptr, first[panel].scale});
  }
  BRAID_INLINE void prefetch(size_t k, int panel, int count) const {
    BRAID_UNROLL
    for (int each = panel; each < panel + count; ++each)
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
void multiply_pieces(const Layout& layout, const uint8_t* strip, int panels, const Tokens& tokens, float* out, size_t stride) {
  Block blocks[kStrip / kLanes];
  const size_t panel_bytes = layout.panel_bytes();
  size_t offset = 0;
  for (int first = 0, depth = 0, run_end = 0; first < layout.columns; first += depth) {
    for (int panel = 0; panel < panels; ++panel) {
      const uint8_t* next = strip + panel * panel_bytes + offset;
      if (first == run_end) blocks[panel] = open_run<Format>(layout, next);
      else blocks[panel].bytes = next;
    }
    if (first == run_end) run_end = std::min(first + layout.run_weights, layout.columns);
    depth = std::min(kPiece, run_end - first);
    offset = blocks[0].bytes - strip + depth * StoredPiece<Format>::kColumnBytes;
    // Near its end, a panel asks for the beginning of its successor in the next strip.
    const ptrdiff_t distance = std::max<ptrdiff_t>(kPrefetchBytes / 2, depth * StoredPiece<Format>::kColumnBytes);
    const StoredPiece<Format> weights{blocks, distance + ptrdiff_t(size_t(blocks[0].bytes - strip + distance) >= panel_bytes ? (panels - 1) * panel_bytes : 0)};
    if (tokens.count <= 6) {
      multiply_floats(tokens.floats, tokens.count, first, depth, weights, panels, out, stride, first > 0);
      continue;
    }
    F32 decoded[kPiece][kStrip / kLanes];
    for (int panel = 0; panel < panels; ++panel)
      for (int k = 0; k < depth; ++k) decoded[k][panel] = weights(k, panel), weights.prefetch(k, panel, 1);
    multiply_floats(tokens.floats, tokens.count, first, depth, DecodedPiece{decoded}, panels, out, stride, first > 0);
  }
}

template <class Format>
void multiply(const Layout& layout, const uint8_t* strip, int panels, const Tokens& tokens, float* out, size_t stride) {
  if constexpr (IntegerFormat<Format>) {
    for (int panel = 0; panel < panels; ++panel)
      multiply_integers<Format>(layout, strip + panel * layout.panel_bytes(), tokens, out + panel * kLanes, stride);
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
