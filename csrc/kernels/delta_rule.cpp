// The gated delta rule, token by token in prefill too, so that chunks never show in the result.
#include <cmath>

#include "kernels/ops.h"

namespace braid {
namespace {

constexpr int kColumns = DeltaShape::kColumns, kVectors = kColumns / kLanes;

// One token's inputs for one value head. The lengths of q and k are divided out of the sums, not out of the vectors.
struct Token {
  const float *q, *k, *v;
  float q_scale, k_scale, decay, beta;
};

float inverse_length(const float* vector, int width) { return 1 / std::sqrt(sum_of_squares(vector, width) + 1e-6f); }

// Moves one block of columns from `before` to `after`, which may be the same memory, and writes its outputs.
// `upcoming` is the block that is needed next, if it may be far away. `log`, if not null, takes the change.
void advance(const Token& token, int key_width, int first, int count, const float* before, float* after, float* out,
             const float* upcoming, float* log) {
  F32 recalled[2][kVectors] = {}, change[kVectors], read[kVectors] = {};  // two sets of sums hide the latency
  const auto recall = [&](int row, F32* sums) BRAID_LAMBDA {
    BRAID_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] = fma(splat(token.k[row]), load(before + row * kColumns + v * kLanes), sums[v]);
  };
  for (int row = 0; row + 1 < key_width; row += 2) recall(row, recalled[0]), recall(row + 1, recalled[1]);
  if (key_width % 2) recall(key_width - 1, recalled[0]);
  BRAID_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const F32 value = load_upto(token.v + first + v * kLanes, count - v * kLanes);
    change[v] =
        (value - (recalled[0][v] + recalled[1][v]) * (token.decay * token.k_scale)) * (token.beta * token.k_scale);
    if (log) store(log + v * kLanes, change[v]);
  }
  const F32 decay = splat(token.decay);
  for (int row = 0; row < key_width; ++row) {
    const F32 key = splat(token.k[row]), query = splat(token.q[row]);
    BRAID_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = row * kColumns + v * kLanes;
      if (at % 16 == 0) __builtin_prefetch(upcoming + at);
      const F32 state = fma(key, change[v], load(before + at) * decay);
      store(after + at, state);
      read[v] = fma(query, state, read[v]);
    }
  }
  BRAID_UNROLL
  for (int v = 0; v < kVectors; ++v) store_upto(out + first + v * kLanes, count - v * kLanes, read[v] * token.q_scale);
}

// Does to a block what `advance` did when it wrote this log. The decay follows the key.
void replay(const float* change, const float* key, int key_width, const float* before, float* after) {
  F32 changes[kVectors];
  std::memcpy(changes, change, sizeof changes);
  const F32 decay = splat(key[key_width]);
  for (int row = 0; row < key_width; ++row) {
    BRAID_UNROLL
    for (int v = 0, at = row * kColumns; v < kVectors; ++v, at += kLanes)
      store(after + at, fma(splat(key[row]), changes[v], load(before + at) * decay));
  }
}

struct DeltaRule {
  TensorPtr q, k, v, a, b;
  DeltaShape shape;
  SlotPart state;
  std::vector<float> rates, rate_biases;
  bool tiled;
  TensorPtr out;

  Token token(int row, int head) const {
    const int key_head = tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    const float *query = q->row(row) + key_head * shape.key_width, *key = k->row(row) + key_head * shape.key_width;
    const float step = a->row(row)[head] + rate_biases[head];
    const float softplus = step > 20 ? step : std::log1p(exp(step));
    return {query,
            key,
            v->row(row) + head * shape.value_width,
            inverse_length(query, shape.key_width) / std::sqrt(float(shape.key_width)),
            inverse_length(key, shape.key_width),
            exp(-rates[head] * softplus),
            sigmoid(splat(b->row(row)[head]))[0]};
  }

  // Rows up to a saved one advance in that row's slot, and those after the last in `spare`.
  void run(const Batch& batch, int sequence, int head, Token* tokens, float* spare) const {
    const int begin = batch.row_starts[sequence], end = batch.row_starts[sequence + 1];
    for (int row = begin; row < end; ++row) tokens[row - begin] = token(row, head);
    const int sure = SlotPart::last_sure_row(batch, sequence), source = batch.source_slots[sequence];
    const size_t key_offset = shape.num_blocks() * kColumns;
    const auto update = [&](int slot, int draft) {
      return state.in(slot) + shape.log_start(head) + draft * shape.update_floats();
    };
    for (int block = 0; block < shape.num_blocks(); ++block) {
      const size_t offset = (head * shape.num_blocks() + block) * shape.block_floats();
      const int first = block * kColumns;
      if (source < 0) std::fill_n(spare, shape.block_floats(), 0.0f);
      const float* before = source < 0 ? spare : state.in(source) + offset;
      for (int row = begin, saved = begin - 1; row < end; ++row) {
        if (saved < row)
          for (saved = row; saved < end && batch.row_slots[saved] < 0;) ++saved;
        float* after = saved < end ? state.in(batch.row_slots[saved]) + offset : spare;
        const float* upcoming = row == begin ? before + shape.block_floats() : after;
        for (int draft = 0; row == begin && draft < batch.num_replayed[sequence]; ++draft, before = after)
          replay(update(source, draft) + first, update(source, draft) + key_offset, shape.key_width, before, after);
        advance(tokens[row - begin], shape.key_width, first, shape.value_width - first, before, after,
                out->row(row) + head * shape.value_width, upcoming,
                row > sure ? update(batch.row_slots[sure], row - sure - 1) + first : nullptr);
        before = after;
      }
    }
    for (int row = sure + 1; row < end; ++row) {  // only now, since every block has needed the keys of the last log
      const Token& draft = tokens[row - begin];
      *std::copy_n(draft.k, shape.key_width, update(batch.row_slots[sure], row - sure - 1) + key_offset) = draft.decay;
    }
  }

  void operator()(Workspace& work, const Batch& batch) const {
    const size_t rows = batch.num_rows();
    for (const TensorPtr& input : {q, k, v, a, b})
      require(size_t(input->rows()) == rows, "delta_rule: each token has a row");
    state.check(batch);
    out->resize(int(rows));
    const double size = double(shape.value_heads) * shape.key_width * shape.value_width;
    work.tally.bytes += 2 * sizeof(float) * size * batch.num_sequences();  // read and written
    work.tally.operations += 7 * size * double(rows);
    Token* tokens = work.scratch[0].reserve<Token>(work.pool.size() * rows);
    float* spare = work.scratch[1].reserve<float>(work.pool.size() * shape.block_floats());
    work.pool.run(shape.value_heads * batch.num_sequences(), [&](int task, int worker) {
      run(batch, task / shape.value_heads, task % shape.value_heads, tokens + worker * rows,
          spare + worker * shape.block_floats());
    });
  }
};

}  // namespace

Op delta_rule(TensorPtr q, TensorPtr k, TensorPtr v, TensorPtr a, TensorPtr b, DeltaShape shape,
              std::shared_ptr<Units> slots, size_t offset, std::vector<float> rates, std::vector<float> rate_biases,
              bool tiled, TensorPtr out) {
  const int heads = shape.value_heads;
  require(q->width() == shape.key_heads * shape.key_width && k->width() == q->width() &&
              v->width() == heads * shape.value_width && out->width() == v->width() && a->width() == heads &&
              b->width() == heads && int(rates.size()) == heads && int(rate_biases.size()) == heads,
          "delta_rule: the shapes differ");
  return {DeltaRule{q, k, v, a, b, shape, SlotPart(slots, offset, shape.num_bytes(), shape.max_drafts), rates,
                    rate_biases, tiled, out}};
}

}  // namespace braid
