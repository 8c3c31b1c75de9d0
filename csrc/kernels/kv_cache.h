// Keys and values as binary16, in pages of kPageTokens tokens.
//
//   pool   | page 0 | page 1 | ...           a page has all layers, so memory in use follows pages in use
//   page   | layer 0 | layer 1 | ...
//   layer  | head 0 | head 1 | ...
//   head   | keys [key_width][kPageTokens] | values [kPageTokens][value_stride] |
//
// Keys are transposed so that a lane is a position when scores are computed.
#pragma once

#include "runtime/step.h"

namespace braid {

class KVLayer {
 public:
  struct Shape {
    int num_heads, key_width, value_width;
  };

  // The layers of one pool.
  static std::vector<std::shared_ptr<KVLayer>> allocate(const std::vector<Shape>& shapes, int num_pages) {
    std::vector<std::shared_ptr<KVLayer>> layers;
    size_t page_size = 0;
    for (const Shape& shape : shapes) {
      layers.emplace_back(new KVLayer(shape, num_pages, page_size));
      page_size += shape.num_heads * layers.back()->head_size();
    }
    require(num_pages > 0 && page_size < (size_t{1} << 60) / num_pages, "the cache's size is invalid");
    const Bytes memory = map_memory(num_pages * page_size * sizeof(Half));
    for (const auto& layer : layers) layer->memory_ = memory, layer->page_size_ = page_size;
    return layers;
  }

  const int num_heads, key_width, value_width, value_stride, num_pages;

  Half* keys(int page, int head) const {
    return reinterpret_cast<Half*>(memory_.get()) + page * page_size_ + offset_ + head * head_size();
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
  KVLayer(Shape shape, int pages, size_t offset)
      : num_heads(checked(shape.num_heads)),
        key_width(checked(shape.key_width)),
        value_width(checked(shape.value_width)),
        value_stride(round_up(value_width, kLanes)),
        num_pages(pages),
        offset_(offset) {}

  static int checked(int size) {
    require(size > 0 && size <= 4096, "the number and the width of attention heads are 1 to 4096");
    return size;
  }

  size_t head_size() const { return size_t(key_width + value_stride) * kPageTokens; }

  Bytes memory_;
  size_t offset_, page_size_ = 0;  // in halves
};

}  // namespace braid
