#include "kernels/matrix.h"

#include <utility>

#include "runtime/check.h"

namespace braid {
namespace {

const FormatKernels& find_format(const std::string& name) {
  for (const FormatKernels& format : all_formats())
    if (name == format.name) return format;
  throw std::invalid_argument("no kernel for the format " + name);
}

constexpr const char* kScaleNames[] = {"", "F32", "F16", "BF16", "E8M0"};  // by ScaleType
constexpr int kScaleBytes[] = {0, 4, 2, 2, 1};

}  // namespace

Format::Format(const std::string& name, const std::string& scale_name, int run_weights, std::vector<uint32_t> entries)
    : kernels(find_format(name)), run_weights(run_weights), codebook(std::move(entries)) {
  const auto found = std::ranges::find(kScaleNames, scale_name);
  require(found != std::end(kScaleNames) && kernels.scaled != scale_name.empty(), "a format's scales are invalid");
  scale_type = ScaleType(found - kScaleNames);
  require(!kernels.scaled || (run_weights > 0 && run_weights <= 1 << 24 && run_weights % kernels.block_weights == 0),
          "a scale covers a whole number of blocks");
  require(int(codebook.size()) == kernels.codebook_size, "a codebook has the wrong size");
}

Matrix::Matrix(std::shared_ptr<Format> format, int rows, int columns, std::vector<int> order)
    : format_(std::move(format)), rows_(rows), order_(std::move(order)) {
  const FormatKernels& kernels = format_->kernels;
  require(rows > 0 && rows <= 1 << 24 && columns > 0 && columns <= 1 << 24, "a matrix's shape is invalid");
  require(columns % kernels.block_weights == 0, "a row is a whole number of blocks");
  require(order_.empty() || (kernels.has_zeros && int(order_.size()) == columns &&
                             std::ranges::all_of(order_, [&](int each) { return each >= 0 && each < columns; })),
          "an order lists the columns of an integer matrix");
  const int run_weights = kernels.scaled ? format_->run_weights : columns,
            scale_bytes = kScaleBytes[int(format_->scale_type)];
  layout_ = {columns,
             run_weights,
             format_->scale_type,
             scale_bytes,
             scale_bytes + kernels.has_zeros,
             0,
             format_->codebook.data()};
  layout_.row_bytes = block_bytes() + size_t(ceil_div(columns, run_weights)) * layout_.header_bytes;
}

size_t Matrix::block_bytes() const {
  return size_t(columns()) / format_->kernels.block_weights * format_->kernels.block_bytes;
}

// The padding keeps the planes in different sets of the processor's caches.
size_t Matrix::plane_bytes() const { return round_up(layout_.panel_bytes() * ceil_div(rows_, kBandRows), 64) + 3 * 64; }

uint8_t* Matrix::panel_at(int row) const {
  return &panels_[row / kLanes % kBand * plane_bytes() + row / kBandRows * layout_.panel_bytes()];
}

void Matrix::allocate(Arena& arena) { panels_ = arena.allocate(kBand * plane_bytes()); }

void Matrix::check(const Stored& stored) const {
  const size_t runs = ceil_div(columns(), layout_.run_weights);
  require(stored.has_rows_of(block_bytes()) &&
              (!format_->kernels.scaled || stored.scales.has(stored.rows(), runs, layout_.scale_bytes)) &&
              (!format_->kernels.has_zeros || stored.zeros.has(stored.rows(), runs, 1)),
          "the stored rows do not have the matrix's format");
}

void Matrix::interleave(const Stored& stored, size_t first_row, uint8_t* to) const {
  const FormatKernels& kernels = format_->kernels;
  const size_t size = block_bytes();
  thread_local std::vector<uint8_t> spare;
  spare.resize(std::max(spare.size(), 2 * kLanes * size));
  size_t numbers[kLanes];
  const uint8_t* rows[kLanes];
  for (int row = 0; row < kLanes; ++row) {
    numbers[row] = std::min(first_row + row, stored.rows() - 1);  // the last row also fills the lanes behind it
    uint8_t *whole = &spare[2 * row * size], *reordered = whole + size;
    rows[row] = stored.row(numbers[row], {whole, size});
    if (!order_.empty()) reorder_codes(std::exchange(rows[row], reordered), order_, kernels.block_bytes / 4, reordered);
  }
  const size_t num_blocks = columns() / kernels.block_weights, run_blocks = layout_.run_weights / kernels.block_weights;
  for (size_t run = 0, first = 0; first < num_blocks; ++run, first += run_blocks) {
    const auto copy = [&]<class Item>(Item, const Table& table) {
      for (const size_t number : numbers)
        store(std::exchange(to, to + sizeof(Item)), load<Item>(table.at(number, run)));
    };
    if (layout_.scale_bytes == 1) copy(uint8_t{}, stored.scales);
    if (layout_.scale_bytes == 2) copy(uint16_t{}, stored.scales);
    if (layout_.scale_bytes == 4) copy(uint32_t{}, stored.scales);
    if (kernels.has_zeros) copy(uint8_t{}, stored.zeros);
    const size_t count = std::min(run_blocks, num_blocks - first);
    kernels.interleave(rows, first, count, to);
    to += count * kernels.block_bytes * kLanes;
  }
}

void Matrix::fill(int first_row, const Stored& stored) {
  check(stored);
  require(panels_ && first_row >= 0 && first_row % kStrip == 0 && first_row + stored.rows() <= size_t(rows_),
          "the rows do not fit the matrix");
  for (size_t row = 0; row < stored.rows(); row += kLanes) interleave(stored, row, panel_at(first_row + int(row)));
}

void Matrix::map(Stored stored) {
  check(stored);
  require(stored.rows() == size_t(rows_), "the rows do not fit the matrix");
  mapped_ = std::move(stored);
}

void Matrix::will_need() const {
  if (mapped_) mapped_->blocks.will_need();
}

// Valid until this thread's next call.
Band Matrix::band_at(int row) const {
  if (!mapped_) return {panel_at(row), plane_bytes()};
  thread_local Scratch scratch;
  uint8_t* memory = scratch.reserve<uint8_t>(kBand * layout_.panel_bytes());
  for (int panel = 0; panel < kBand; ++panel)
    interleave(*mapped_, row + panel * kLanes, memory + panel * layout_.panel_bytes());
  return {memory, layout_.panel_bytes()};
}

void Matrix::multiply(int strip, const Tokens& tokens, float* out, size_t stride) const {
  const int end = std::min((strip + 1) * kStrip, rows_);
  for (int row = strip * kStrip; row < end; row += kBandRows, out += kBandRows)
    format_->kernels.multiply(layout_, band_at(row), std::min(kBand, ceil_div(end - row, kLanes)), tokens, out, stride);
}

void Matrix::decode_row(int row, float* out) const {
  format_->kernels.decode_row(layout_, band_at(row - row % kBandRows)[row % kBandRows / kLanes], row % kLanes, out);
  if (order_.empty()) return;
  const std::vector<float> sorted(out, out + columns());
  for (int at = 0; at < columns(); ++at) out[order_[at]] = sorted[at];
}

}  // namespace braid
