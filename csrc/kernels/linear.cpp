#include "kernels/ops.h"
#include "kernels/products.h"

namespace braid {

Linear::Linear(MatrixPtr weights, std::vector<float> biases, float factor)
    : matrix(std::move(weights)), bias(std::move(biases)), scale(factor) {
  require(bias.empty() || bias.size() == size_t(matrix->rows()), "linear: a bias has one value for each output");
  bias.resize(round_up(bias.size(), kStrip));
}

void Linear::multiply(int strip, const Tokens& tokens, float* out, size_t stride) const {
  matrix->multiply(strip, tokens, out, stride);
  if (bias.empty() && scale == 1) return;
  for (int token = 0; token < tokens.count; ++token, out += stride)
    for (int at = 0; at < kStrip; at += kLanes)
      store(out + at, (load(out + at) + (bias.empty() ? F32{} : load(&bias[strip * kStrip + at]))) * scale);
}

Op linear(TensorPtr x, std::vector<Linear> layers, std::vector<TensorPtr> outs) {
  require(!layers.empty() && layers.size() == outs.size(), "linear: each layer has an output");
  const auto has_order = [](const Linear& layer) { return !layer.matrix->order().empty(); };
  if (layers.size() > 1 && std::ranges::any_of(layers, has_order)) {  // each takes the input in its own order
    std::vector<Op> singles;
    for (size_t index = 0; index < layers.size(); ++index) singles.push_back(linear(x, {layers[index]}, {outs[index]}));
    return {[=](Workspace& work, const Batch& batch) {
      for (const Op& single : singles) single.run(work, batch);
    }};
  }
  bool quantize = false;
  for (size_t index = 0; index < layers.size(); ++index) {
    const Matrix& matrix = *layers[index].matrix;
    require(matrix.columns() == x->width() && matrix.rows() == outs[index]->width(), "linear: the shapes differ");
    quantize |= matrix.is_quantized() && matrix.order().empty();
  }
  return {[=](Workspace& work, const Batch&) {
    Inputs inputs = Inputs::of(work, work.scratch[0], *x, quantize);
    if (const Matrix& first = *layers[0].matrix; !first.order().empty())
      inputs = inputs.reordered(work, work.scratch[0], x->width(), [&](int) -> const Matrix& { return first; });
    Products products;
    for (size_t index = 0; index < layers.size(); ++index) {
      outs[index]->resize(x->rows());
      products.add(int(index), *layers[index].matrix, 0, x->rows());
    }
    products.run(work, [&](int index, int strip, int first, int count) {
      const Tensor& out = *outs[index];
      layers[index].multiply(strip, inputs.slice(first, count), out.row(first) + strip * kStrip, out.stride());
    });
  }};
}

Op draft_logits(TensorPtr x, Linear head, int first_token, TensorPtr out) {
  require(first_token >= 0, "draft_logits: the first token is negative");
  return {[=, whole = linear(x, {head}, {out})](Workspace& work, const Batch& batch) {
    const Matrix& matrix = *head.matrix;
    if (batch.head_strips.empty() || !matrix.order().empty() || first_token % kStrip) return whole.run(work, batch);
    std::vector<int> strips;
    for (const int64_t strip : batch.head_strips)
      if (const int64_t own = strip - first_token / kStrip; own >= 0 && own < matrix.num_strips())
        strips.push_back(int(own));
    const Inputs inputs = Inputs::of(work, work.scratch[0], *x, matrix.is_quantized());
    out->resize(x->rows());
    std::fill(out->row(0), out->row(out->rows()), -kInfinity);
    work.pool.run(int(strips.size()), [&](int index, int) {
      const int strip = strips[index];
      for (int first = 0; first < x->rows(); first += kMaxTokens)
        head.multiply(strip, inputs.slice(first, std::min(kMaxTokens, x->rows() - first)),
                      out->row(first) + strip * kStrip, out->stride());
    });
  }};
}

}  // namespace braid
