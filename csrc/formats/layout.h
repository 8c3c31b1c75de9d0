// The part of a matrix's format that is known only at run time.
//
// Panels are multiplied in pairs, whose blocks alternate, so that a product reads one stream of memory. The rows of a
// kScaled format are also cut into runs, each under a header. The last run may be shorter.
//
//   pair | header A | header B | block A | block B | block A | block B | ... | header A | header B | block A | ...
//
// A header is the rows' scales and then, if the format has an offset, their zeros as bytes.
#pragma once

#include "formats/block.h"

namespace braid {

inline constexpr int kPair = 2, kPairRows = kPair * kLanes;

enum class ScaleType { kNone, kF32, kF16, kBF16, kE8M0 };

struct Layout {
  int columns, run_weights;
  ScaleType scale_type;
  int scale_bytes, header_bytes;
  size_t row_bytes;
  const uint32_t* codebook;

  size_t pair_bytes() const { return row_bytes * kPairRows; }
};

template <class Format>
inline constexpr bool kHasZeros = Format::kScaled && requires { requires Format::kHasOffset; };

// One panel's first block in the run that starts here.
template <class Format>
BRAID_INLINE Block open_run(const Layout& layout, const uint8_t* run, int panel) {
  const uint8_t* first = run + panel * Format::kBytes * kLanes;
  if constexpr (!Format::kScaled) return {first, layout.codebook};
  run += panel * layout.header_bytes * kLanes;
  const F32 scale = layout.scale_type == ScaleType::kF16    ? load_half(run)
                    : layout.scale_type == ScaleType::kBF16 ? F32(load_u16(run) << 16)
                    : layout.scale_type == ScaleType::kF32  ? load(run)
                                                            : power_of_two(load_u8(run), -127);
  const F32 zero = kHasZeros<Format> ? to_float(load_u8(run + layout.scale_bytes * kLanes)) : F32{};
  return {first + layout.header_bytes * kPairRows, nullptr, scale, zero};
}

// Calls visit(both blocks, column of their first weight) along a pair.
template <class Format, class Visit>
BRAID_INLINE void for_blocks(const Layout layout, const uint8_t* pair, Visit visit) {
  for (int column = 0; column < layout.columns;) {
    Block blocks[kPair] = {open_run<Format>(layout, pair, 0), open_run<Format>(layout, pair, 1)};
    const int end = Format::kScaled ? std::min(column + layout.run_weights, layout.columns) : layout.columns;
    pair = blocks[0].bytes;
    do {
      blocks[0].bytes = pair, blocks[1].bytes = pair + Format::kBytes * kLanes;
      visit(blocks, column);
      pair += Format::kBytes * kPairRows;
    } while ((column += Format::kWeights) < end);
  }
}

}  // namespace braid
