// Gated MLPs: one for all rows, or the routed experts, each for the rows that chose it.
#include <numeric>

#include "kernels/ops.h"
#include "kernels/products.h"

namespace braid {
namespace {

void gate_strip(Activation activation, const float* gate, const float* up, float* out) {
  for (int at = 0; at < kStrip; at += kLanes) store(out + at, activate(activation, load(gate + at)) * load(up + at));
}

class MlpSet {
 public:
  MlpSet(std::vector<Mlp> mlps, int width) : mlps_(std::move(mlps)), width_(width) {
    for (const auto& [gate, up, down, activation] : mlps_) {
      const int inner = gate.matrix->rows();
      require(gate.matrix->columns() == width && up.matrix->columns() == width && up.matrix->rows() == inner &&
                  down.matrix->columns() == inner && down.matrix->rows() == width,
              "an MLP's shapes do not fit together");
      inner_stride_ = std::max(inner_stride_, round_up(inner, kStrip));
      quantized_input_ |= gate.matrix->is_quantized() || up.matrix->is_quantized();
      (takes_groups(down) ? quantized_inner_ : float_inner_) = true;
      for (const Linear* layer : {&gate, &up, &down}) reorders_ |= !layer->matrix->order().empty();
    }
  }

  int size() const { return int(mlps_.size()); }

  Inputs prepare(Workspace& work, const Tensor& x) const {
    return Inputs::of(work, work.scratch[0], x, quantized_input_);
  }

  // MLP m takes rows starts[m] to starts[m + 1] of `inputs` and writes the same rows of `out`.
  void apply(Workspace& work, const Inputs& inputs, std::span<const int> starts, float* out, size_t stride) const {
    const size_t rows = starts.back(), groups_per_row = inner_stride_ / kGroup;
    float* floats = float_inner_ ? work.scratch[1].reserve<float>(rows * inner_stride_) : nullptr;
    InputGroup* groups = quantized_inner_ ? work.scratch[2].reserve<InputGroup>(rows * groups_per_row) : nullptr;
    Products widening, narrowing;
    for (int id = 0; id < size(); ++id) {
      if (starts[id] == starts[id + 1]) continue;
      widening.add(id, *mlps_[id].gate.matrix, starts[id], starts[id + 1] - starts[id]);
      widening.note(*mlps_[id].up.matrix, starts[id + 1] - starts[id]);
      narrowing.add(id, *mlps_[id].down.matrix, starts[id], starts[id + 1] - starts[id]);
      for (const Linear* layer : {&mlps_[id].gate, &mlps_[id].up, &mlps_[id].down}) layer->matrix->will_need();
    }
    const auto suited = [&](const Inputs& given, Linear Mlp::* layer, int width, Scratch& scratch) {
      if (!reorders_) return given;
      return given.reordered(work, scratch, width, [&](int row) -> const Matrix& {
        return *(mlps_[std::ranges::upper_bound(starts, row) - starts.begin() - 1].*layer).matrix;
      });
    };
    const Inputs for_gate = suited(inputs, &Mlp::gate, width_, work.scratch[4]),
                 for_up = suited(inputs, &Mlp::up, width_, work.scratch[5]);

    widening.run(work, [&](int id, int strip, int first, int count) {
      const Mlp& mlp = mlps_[id];
      alignas(64) float gate[kMaxTokens][kStrip], up[kMaxTokens][kStrip];
      if (strip == mlp.gate.matrix->num_strips() - 1)  // leaves no undefined numbers past the last row
        std::fill_n(gate[0], count * kStrip, 0.0f), std::fill_n(up[0], count * kStrip, 0.0f);
      mlp.gate.multiply(strip, for_gate.slice(first, count), gate[0], kStrip);
      mlp.up.multiply(strip, for_up.slice(first, count), up[0], kStrip);
      const bool quantize = takes_groups(mlp.down);
      for (size_t token = 0, row = first; token < size_t(count); ++token, ++row)
        gate_strip(mlp.activation, gate[token], up[token],
                   quantize ? up[token] : floats + row * inner_stride_ + strip * kStrip);
      for (size_t token = 0, row = first; quantize && token < size_t(count); ++token, ++row)
        quantize_group(up[token], groups[row * groups_per_row + strip]);
    });

    const Inputs inner = suited(Inputs(int(rows), inner_stride_, floats, inner_stride_, groups), &Mlp::down,
                                inner_stride_, work.scratch[4]);
    narrowing.run(work, [&](int id, int strip, int first, int count) {
      mlps_[id].down.multiply(strip, inner.slice(first, count), out + first * stride + strip * kStrip, stride);
    });
  }

 private:
  static bool takes_groups(const Linear& layer) {
    return layer.matrix->is_quantized() && layer.matrix->order().empty();
  }

  std::vector<Mlp> mlps_;
  int width_, inner_stride_ = 0;
  bool quantized_input_ = false, quantized_inner_ = false, float_inner_ = false, reorders_ = false;
};

// The (row, choice) pairs of a routing, sorted by expert.
struct Assignments {
  std::vector<int> starts;  // [experts + 1]
  std::vector<int> rows;    // [pairs] the row of each sorted pair
  std::vector<int> places;  // [rows, k] where each pair went

  Assignments(const Tensor& routing, int num_experts)
      : starts(num_experts + 1), rows(size_t(routing.rows()) * (routing.width() / 2)) {
    const int top_k = routing.width() / 2;
    places.reserve(rows.size());
    for (int row = 0; row < routing.rows(); ++row)
      for (const float expert : std::span(routing.row(row), top_k)) {
        require(expert >= 0 && expert < float(num_experts), "experts: a row chose an expert that does not exist");
        ++starts[int(expert) + 1];
      }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int> next = starts;
    for (int row = 0; row < routing.rows(); ++row)
      for (const float expert : std::span(routing.row(row), top_k)) {
        places.push_back(next[int(expert)]++);
        rows[places.back()] = row;
      }
  }
};

}  // namespace

Op gated_mlp(TensorPtr x, Mlp mlp, TensorPtr out) {
  require(out->width() == x->width(), "gated_mlp: the widths differ");
  return {[x, out, mlps = MlpSet({mlp}, x->width())](Workspace& work, const Batch&) {
    out->resize(x->rows());
    const int starts[] = {0, x->rows()};
    mlps.apply(work, mlps.prepare(work, *x), starts, out->row(0), out->stride());
  }};
}

Op experts(TensorPtr x, TensorPtr routing, const MlpList& experts, TensorPtr out) {
  require(out->width() == x->width() && routing->width() % 2 == 0, "experts: the widths do not fit together");
  return {[x, routing, out, mlps = MlpSet(experts.mlps, x->width())](Workspace& work, const Batch&) {
    require(routing->rows() == x->rows(), "experts: the row counts differ");
    out->resize(x->rows());
    const Assignments pairs(*routing, mlps.size());
    const size_t stride = out->stride(), top_k = routing->width() / 2;
    float* results = work.scratch[3].reserve<float>(pairs.rows.size() * stride);
    mlps.apply(work, Inputs(mlps.prepare(work, *x), pairs.rows), pairs.starts, results, stride);

    work.for_rows(x->rows(), x->width(), [&](int row) {
      const float* weights = routing->row(row) + top_k;
      const int* places = &pairs.places[row * top_k];
      float* to = out->row(row);
      for (size_t at = 0; at < stride; at += kLanes) {
        F32 sum{};
        for (size_t choice = 0; choice < top_k; ++choice)  // in routing order
          sum = fma(splat(weights[choice]), load(results + places[choice] * stride + at), sum);
        store(to + at, sum);
      }
    });
  }};
}

}  // namespace braid
