// Keys and values as binary16, in pages of kPageTokens tokens.
//
//   page   | layer | layer | ...             all the layers of its pool, so memory in use follows pages in use
//   layer  | head 0 | head 1 | ...
//   head   | keys [key_width][kPageTokens] | values [kPageTokens][value_stride] |
//
// Keys are transposed so that a lane is a position when scores are computed.
#pragma once

#include "runtime/step.h"

namespace braid {

struct KVShape {
  int num_heads, key_width, value_width, value_stride;
  int window;  // the keys that a query sees, its own included; 0 for all

  KVShape(int num_heads, int key_width, int value_width, int window)
      : num_heads(num_heads), key_width(key_width), value_width(value_width), window(window) {
    for (const int size : {num_heads, key_width, value_width})
      require(size > 0 && size <= 4096, "the number and the width of attention heads are 1 to 4096");
    require(window >= 0, "a window is not negative");
    value_stride = round_up(value_width, kLanes);
  }
  size_t head_bytes() const { return size_t(key_width + value_stride) * kPageTokens * sizeof(Half); }
  size_t num_bytes() const { return num_heads * head_bytes(); }
  int first_visible(int position) const { return window ? std::max(position + 1 - window, 0) : 0; }
};

class KVLayer : public KVShape {
 public:
  KVLayer(KVShape shape, std::shared_ptr<Units> pages, size_t offset)
      : KVShape(shape), pages_(std::move(pages)), offset_(offset) {
    pages_->check_part(offset, num_bytes());
  }

  // The page tables of the pool that this layer is in.
  std::span<const int32_t> tables(const Batch& batch) const { return window ? batch.window_pages : batch.pages; }

  void check(const Batch& batch) const {
    require(tables(batch).size() == batch.pages.size(), "a window layer needs the batch's window pages");
    for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
      const int32_t* table = &tables(batch)[batch.page_starts[sequence]];
      const int last = batch.positions[batch.row_starts[sequence + 1] - 1] / kPageTokens;
      for (int at = first_visible(batch.positions[batch.row_starts[sequence]]) / kPageTokens; at <= last; ++at)
        require(table[at] >= 0 && table[at] < pages_->count(), "a page is outside the cache");
    }
  }

  Half* keys(int page, int head) const {
    return reinterpret_cast<Half*>(pages_->at(page) + offset_ + head * head_bytes());
  }
  Half* values(int page, int head) const { return keys(page, head) + key_width * kPageTokens; }

  // Stored numbers are always finite, so that a masked position's zero weight cancels whatever the page last held.
  void write(int page, int slot, int head, const float* key, const float* value) const {
    const auto finite = [](F32 x) { return min(max(x, splat(-65504)), splat(65504)); };
    Half *key_column = keys(page, head) + slot, *value_row = values(page, head) + slot * value_stride;
    for (int at = 0; at < key_width; at += kLanes) {
      Half halves[kLanes];
      store_half(halves, finite(load_upto(key + at, key_width - at)));
      for (int lane = 0; lane < std::min(kLanes, key_width - at); ++lane)
        key_column[(at + lane) * kPageTokens] = halves[lane];
    }
    for (int at = 0; at < value_width; at += kLanes)
      store_half(value_row + at, finite(load_upto(value + at, value_width - at)));
  }

 private:
  std::shared_ptr<Units> pages_;
  size_t offset_;
};

}  // namespace braid
