// The state of recurrent layers: float32, in slots that each hold all layers of one sequence at one position.
#pragma once

#include "runtime/step.h"

namespace braid {

// One layer's part of every slot.
class SlotPart {
 public:
  SlotPart(std::shared_ptr<Units> slots, size_t offset, size_t size) : slots_(std::move(slots)), offset_(offset) {
    slots_->check_part(offset, size);
  }

  // Null for slot -1.
  float* in(int slot) const { return slot < 0 ? nullptr : reinterpret_cast<float*>(slots_->at(slot) + offset_); }

  void check(const Batch& batch) const {
    require(batch.row_slots.size() == batch.token_ids.size() && int(batch.source_slots.size()) == batch.num_sequences(),
            "a recurrent layer needs the batch's slots");
    for (const auto& slots : {batch.source_slots, batch.row_slots})
      for (const int slot : slots) require(slot >= -1 && slot < slots_->count(), "a slot is outside the cache");
  }

 private:
  std::shared_ptr<Units> slots_;
  size_t offset_;
};

// A slot holds the last inputs, oldest first: [taps - 1][channels rounded up to 32].
struct ConvShape {
  static constexpr int kMaxTaps = 8;
  int channels, taps;

  ConvShape(int channels, int taps) : channels(channels), taps(taps) {
    require(channels > 0 && channels <= 1 << 24 && taps > 1 && taps <= kMaxTaps, "a convolution has 2 to 8 taps");
  }
  size_t stride() const { return round_up(channels, 32); }
  size_t num_bytes() const { return (taps - 1) * stride() * sizeof(float); }
};

// A slot holds each value head's matrix in blocks of columns, which are independent of one another and fit the
// first-level cache: [value heads][blocks][key_width][kColumns].
struct DeltaShape {
  static constexpr int kColumns = 4 * kLanes, kMaxKeyWidth = 512;
  int key_heads, value_heads, key_width, value_width;

  DeltaShape(int key_heads, int value_heads, int key_width, int value_width)
      : key_heads(key_heads), value_heads(value_heads), key_width(key_width), value_width(value_width) {
    for (const int size : {key_heads, value_heads, key_width, value_width})
      require(size > 0 && size <= kMaxKeyWidth, "the number and the width of DeltaNet heads are 1 to 512");
    require(value_heads % key_heads == 0, "value heads share key heads evenly");
  }
  int num_blocks() const { return ceil_div(value_width, kColumns); }
  size_t block_floats() const { return size_t(key_width) * kColumns; }
  size_t num_bytes() const { return value_heads * num_blocks() * block_floats() * sizeof(float); }
};

}  // namespace braid
