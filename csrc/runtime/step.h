// What a recorded op is, and what it is given when it is replayed.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/check.h"
#include "runtime/memory.h"
#include "runtime/pool.h"
#include "simd/simd.h"

namespace braid {

// Float32 rows. The width is fixed when a pass is recorded; the op that writes a tensor sets its row count.
class Tensor {
 public:
  explicit Tensor(int width) : width_(width) { require(width > 0 && width <= 1 << 24, "a tensor's width is invalid"); }

  int width() const { return width_; }
  int rows() const { return rows_; }
  size_t stride() const { return round_up(width_, 32); }  // products write 32 columns at a time
  float* row(size_t index) const { return data_ + index * stride(); }

  void resize(int rows) {
    data_ = memory_.reserve<float>(rows * stride());
    rows_ = rows;
  }

 private:
  int width_, rows_ = 0;
  float* data_ = nullptr;
  Scratch memory_;
};

using TensorPtr = std::shared_ptr<Tensor>;

inline constexpr int kPageTokens = 32;

// braid.core.batch.Rows: what each row of a tensor stands for.
enum class Rows { kTokens, kLogits, kEmbedded, kOther };

// One of a batch's named inputs: contiguous rows.
struct Input {
  std::string name;
  const float* data;
  int rows, width;
};

// braid.core.batch.Batch, which documents the fields.
struct Batch {
  using Ints = std::span<const int32_t>;

  Ints token_ids, positions, row_starts, logit_rows, embedded_rows, pages, page_starts;
  Ints rope_positions;  // the same as `positions` where Python leaves it empty
  // These are checked by the ops that use them.
  Ints window_pages, source_slots, row_slots, num_replayed, num_drafts;
  Ints hidden_sources, hidden_targets, head_strips;
  std::vector<Input> inputs;

  int num_rows() const { return int(token_ids.size()); }
  int num_sequences() const { return int(row_starts.size()) - 1; }
  void check() const;

  // Throws unless a tensor with this many rows can be in that row space.
  void check_rows(int count, Rows rows) const;

  // The token that a row stands for, in a tensor with a row for each token or for each logit row.
  int token_of(Rows rows, int row) const { return rows == Rows::kLogits ? logit_rows[row] : row; }
};

// What ops have done, for profiles. Only the large ones count their bytes and operations.
struct Tally {
  double seconds = 0, bytes = 0, operations = 0;
};

// The threads and working memory that the ops of one backend share.
struct Workspace {
  Workspace(int num_threads, const std::vector<std::vector<int>>& cpus) : pool(num_threads, cpus) {}

  Pool pool;
  Scratch scratch[6];  // an op may use any of these; nothing in them outlives it
  Tally tally;         // of the op that is running

  // Calls body(row) for all rows, on several threads only when there is enough work to pay for them.
  template <class Body>
  void for_rows(int rows, int width, const Body& body) {
    const int per_task = ceil_div(8192, width);
    pool.run(ceil_div(rows, per_task), [&](int task, int) {
      for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
    });
  }
};

struct Op {
  std::function<void(Workspace&, const Batch&)> run;
};

}  // namespace braid
