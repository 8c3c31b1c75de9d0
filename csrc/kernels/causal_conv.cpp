// The short causal convolution of recurrent layers, channel by channel, followed by SiLU.
#include "kernels/ops.h"

namespace braid {
namespace {

constexpr int kChannelsPerTask = 1024;

struct CausalConv {
  TensorPtr x;
  ConvShape shape;
  SlotPart state;
  std::vector<float> taps;  // [taps][stride]
  TensorPtr out;

  // Convolves `count` channels of one sequence, from `first` on, and saves the inputs that later steps need.
  void run(const Batch& batch, int sequence, int first, int count) const {
    const int num_old = shape.taps - 1;
    const size_t stride = shape.stride();
    alignas(64) float old[ConvShape::kMaxTaps - 1][kChannelsPerTask];  // copied, since its slot may be written below
    const float* inputs[ConvShape::kMaxTaps];                          // oldest first
    const float* source = state.in(batch.source_slots[sequence]);
    const int last_known = SlotPart::last_known_row(batch, sequence);
    // The logged inputs follow the older ones, so accepting drafts only moves the start.
    if (source) source += batch.num_replayed[sequence] * stride;
    for (int age = 0; age < num_old; ++age) {
      if (source) {
        std::copy_n(source + age * stride + first, count, old[age]);
      } else {
        std::fill_n(old[age], count, 0.0f);
      }
      inputs[age] = old[age];
    }
    for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
      inputs[num_old] = x->row(row) + first;
      float* to = out->row(row) + first;
      for (int at = 0; at < count; at += kLanes) {
        F32 sum{};
        for (int tap = 0; tap <= num_old; ++tap)
          sum = fma(load(&taps[tap * stride + first + at]), load(inputs[tap] + at), sum);
        store(to + at, silu(sum));
      }
      if (row > last_known) {
        const int draft = row - last_known - 1;
        float* log = state.in(batch.row_slots[last_known]) + num_old * stride;
        std::copy_n(inputs[num_old], count, log + draft * stride + first);
      }
      std::copy_n(inputs + 1, num_old, inputs);  // drops the oldest input
      float* saved = state.in(batch.row_slots[row]);
      if (saved)
        for (int age = 0; age < num_old; ++age) std::copy_n(inputs[age], count, saved + age * stride + first);
    }
  }

  void operator()(Workspace& work, const Batch& batch) const {
    require(x->rows() == batch.num_rows(), "causal_conv: each token has a row");
    state.check(batch);
    out->resize(x->rows());
    const int stride = int(shape.stride());
    const int per_sequence = ceil_div(stride, kChannelsPerTask);
    work.pool.run(per_sequence * batch.num_sequences(), [&](int task, int) {
      const int first = task / batch.num_sequences() * kChannelsPerTask;
      run(batch, task % batch.num_sequences(), first, std::min(kChannelsPerTask, stride - first));
    });
  }
};

}  // namespace

Op causal_conv(TensorPtr x, ConvShape shape, std::shared_ptr<Units> slots, size_t offset, std::vector<float> weight,
               TensorPtr out) {
  require(x->width() == shape.channels && out->width() == shape.channels &&
              weight.size() == size_t(shape.channels) * shape.taps,
          "causal_conv: the shapes differ");
  std::vector<float> taps(shape.taps * shape.stride());
  for (size_t channel = 0; channel < size_t(shape.channels); ++channel)
    for (int tap = 0; tap < shape.taps; ++tap)
      taps[tap * shape.stride() + channel] = weight[channel * shape.taps + tap];
  return {CausalConv{x, shape, SlotPart(slots, offset, shape.num_bytes(), shape.max_drafts), std::move(taps), out}};
}

}  // namespace braid
