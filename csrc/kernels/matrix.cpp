#include "kernels/matrix.h"

#include "formats/floats.h"
#include "formats/k_blocks.h"
#include "formats/small_blocks.h"
#include "kernels/float_tile.h"
#include "kernels/integer_tile.h"
#include "runtime/check.h"

namespace braid {

struct FormatKernels {
  const char* name;
  int block_weights, block_bytes;
  void (*interleave)(const uint8_t* row, int columns, int lane, uint8_t* panel);
  void (*decode_row)(const uint8_t* panel, int columns, int lane, float* out);
  void (*multiply)(const uint8_t* strip, int panels, int columns, const Tokens& tokens, float* out, size_t stride);
};

namespace {

template <class Format, int kOffset = 0>
BRAID_INLINE void interleave_fields(const uint8_t* block, int lane, uint8_t* to) {
  if constexpr (kOffset < Format::kBytes) {
    constexpr int kSize = Format::field_size(kOffset);
    std::memcpy(to + kOffset * kLanes + lane * kSize, block + kOffset, kSize);
    interleave_fields<Format, kOffset + kSize>(block, lane, to);
  }
}

template <class Format>
void interleave(const uint8_t* row, int columns, int lane, uint8_t* panel) {
  for (int at = 0; at < columns; at += Format::kWeights, row += Format::kBytes, panel += Format::kBytes * kLanes) {
    if constexpr (requires { Format::prepare(panel); }) {
      uint8_t block[Format::kBytes];
      std::memcpy(block, row, sizeof block);
      Format::prepare(block);
      interleave_fields<Format>(block, lane, panel);
    } else {
      interleave_fields<Format>(row, lane, panel);
    }
  }
}

template <class Format>
void decode_row(const uint8_t* panel, int columns, int lane, float* out) {
  for (int at = 0; at < columns; at += Format::kWeights, panel += Format::kBytes * kLanes) {
    if constexpr (IntegerFormat<Format>) {
      for (int index = 0; index < Format::kWeights / kGroup; ++index) {
        const Group group = Format::decode(Block{panel}, index);
        for (int i = 0; i < kGroup; ++i) {
          const int code = int8_t(group.codes[i / 4][lane] >> i % 4 * 8);
          *out++ = group.scales[i * Format::kScales / kGroup][lane] * float(code - Format::kZero) - group.offset[lane];
        }
      }
    } else {
      *out++ = Format::decode(Block{panel})[lane];
    }
  }
}

template <class Format>
struct FloatPanels {
  const uint8_t* strip;
  size_t panel_bytes;

  BRAID_INLINE const uint8_t* at(int k, int panel) const {
    return strip + panel * panel_bytes + size_t(k) * Format::kBytes * kLanes;
  }
  BRAID_INLINE F32 operator()(int k, int panel) const { return Format::decode(Block{at(k, panel)}); }
  BRAID_INLINE void prefetch(int, int, int) const {}
};

template <class Format>
void multiply(const uint8_t* strip, int panels, int columns, const Tokens& tokens, float* out, size_t stride) {
  const size_t panel_bytes = size_t(columns) / Format::kWeights * Format::kBytes * kLanes;
  if constexpr (IntegerFormat<Format>) {
    for (int panel = 0; panel < panels; ++panel)
      multiply_integers<Format>(strip + panel * panel_bytes, columns, tokens.groups, tokens.count, out + panel * kLanes,
                                stride);
  } else {
    multiply_floats(tokens.floats, tokens.count, 0, columns, FloatPanels<Format>{strip, panel_bytes}, panels, out,
                    stride, false);
  }
}

template <class... Formats>
const FormatKernels& find_among(const std::string& name) {
  static constexpr FormatKernels kTable[] = {{Formats::kName, Formats::kWeights, Formats::kBytes, interleave<Formats>,
                                              decode_row<Formats>, multiply<Formats>}...};
  for (const FormatKernels& format : kTable)
    if (name == format.name) return format;
  throw std::invalid_argument("no kernel for the format " + name);
}

const FormatKernels& find_format(const std::string& name) {
  using namespace formats;
  return find_among<Float32, Float16, BFloat16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4>(name);
}

}  // namespace

Matrix::Matrix(Arena& arena, const std::string& format, int rows, int columns)
    : format_(find_format(format)), rows_(rows), columns_(columns) {
  require(rows > 0 && rows <= 1 << 24 && columns > 0 && columns <= 1 << 24, "a matrix's shape is invalid");
  require(columns % format_.block_weights == 0, "a row is a whole number of blocks");
  row_bytes_ = size_t(columns) / format_.block_weights * format_.block_bytes;
  panels_ = arena.allocate(row_bytes_ * round_up(rows, kLanes));
}

bool Matrix::is_quantized() const { return format_.block_weights > 1; }

void Matrix::fill(int first_row, std::span<const uint8_t> stored) {
  const size_t count = stored.size() / row_bytes_;
  require(stored.size() % row_bytes_ == 0 && first_row >= 0 && first_row + count <= size_t(rows_),
          "the rows do not fit the matrix");
  for (size_t index = 0; index < count; ++index) {
    const size_t row = first_row + index, lane = row % kLanes;
    format_.interleave(&stored[index * row_bytes_], columns_, int(lane), &panels_[(row - lane) * row_bytes_]);
  }
}

void Matrix::multiply(int strip, const Tokens& tokens, float* out, size_t stride) const {
  const int panels = ceil_div(std::min(kStrip, rows_ - strip * kStrip), kLanes);
  format_.multiply(&panels_[row_bytes_ * strip * kStrip], panels, columns_, tokens, out, stride);
}

void Matrix::decode_row(int row, float* out) const {
  format_.decode_row(&panels_[(row - row % kLanes) * row_bytes_], columns_, row % kLanes, out);
}

}  // namespace braid
