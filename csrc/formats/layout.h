// The part of a matrix's format that is known only at run time.
//
// The rows of a kScaled format are cut into runs, each under a header. The last run may be shorter.
//
//   panel | scales | zeros | block | block | ... | scales | zeros | block | ...
//
// Zeros are bytes, and are there if the format has an offset. Other formats have one run and no header.
#pragma once

#include "formats/block.h"

namespace braid {

enum class ScaleType { kNone, kF32, kF16, kBF16, kE8M0 };

struct Layout {
  int columns, run_weights;
  ScaleType scale_type;
  int scale_bytes, header_bytes;
  size_t row_bytes;
  const uint32_t* codebook;

  size_t panel_bytes() const { return row_bytes * kLanes; }
};

template <class Format>
inline constexpr bool kHasZeros = Format::kScaled && requires { requires Format::kHasOffset; };

// The first block of the run that starts here.
template <class Format>
BRAID_INLINE Block open_run(const Layout& layout, const uint8_t* run) {
  if constexpr (!Format::kScaled) return {run, layout.codebook};
  const F32 scale = layout.scale_type == ScaleType::kF16    ? load_half(run)
                    : layout.scale_type == ScaleType::kBF16 ? F32(load_u16(run) << 16)
                    : layout.scale_type == ScaleType::kF32  ? load(run)
                                                            : power_of_two(load_u8(run), -127);
  const F32 zero = kHasZeros<Format> ? to_float(load_u8(run + layout.scale_bytes * kLanes)) : F32{};
  return {run + layout.header_bytes * kLanes, nullptr, scale, zero};
}

// Calls visit(block, column of its first weight) along a panel.
template <class Format, class Visit>
BRAID_INLINE void for_blocks(const Layout layout, const uint8_t* panel, Visit visit) {
  for (int column = 0; column < layout.columns;) {
    Block block = open_run<Format>(layout, panel);
    const int end = Format::kScaled ? std::min(column + layout.run_weights, layout.columns) : layout.columns;
    do {
      visit(block, column);
      block.bytes += Format::kBytes * kLanes;
    } while ((column += Format::kWeights) < end);
    panel = block.bytes;
  }
}

}  // namespace braid
