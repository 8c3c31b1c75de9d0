// Carries hidden states from the model to its draft head.
#include "kernels/ops.h"

namespace braid {
namespace {

// The two places that keep hidden states: units of a row each, and the ends of pages.
struct HiddenStore {
  HiddenShape shape;
  std::shared_ptr<Units> pages, rows;
  size_t offset;

  void check(int width) const {
    require(width == shape.width, "a hidden state has the wrong width");
    pages->check_part(offset, shape.num_bytes());
    rows->check_part(0, shape.row_bytes());
  }

  float* row(int number) const {
    require(number >= 0 && number < rows->count(), "a hidden row is outside the store");
    return reinterpret_cast<float*>(rows->at(number));
  }

  // Returns where a page keeps a position of this token's sequence, or null unless the position is among its page's
  // last `depth`. The position is not after the token's.
  float* in_page(const Batch& batch, int token, int position) const {
    const int index = position % kPageTokens - (kPageTokens - shape.depth);
    if (index < 0) return nullptr;
    const size_t sequence = std::ranges::upper_bound(batch.row_starts, token) - batch.row_starts.begin() - 1;
    const int page = batch.pages[batch.page_starts[sequence] + position / kPageTokens];
    require(page >= 0 && page < pages->count(), "a page is outside the cache");
    return reinterpret_cast<float*>(pages->at(page) + offset + index * shape.row_bytes());
  }
};

}  // namespace

Op save_hidden(TensorPtr x, Rows x_rows, HiddenShape shape, std::shared_ptr<Units> pages, size_t offset,
               std::shared_ptr<Units> rows) {
  const HiddenStore store{shape, pages, rows, offset};
  store.check(x->width());
  return {[=](Workspace&, const Batch& batch) {
    batch.check_rows(x->rows(), x_rows);
    require(int(batch.hidden_targets.size()) == x->rows(), "save_hidden: each row has a target");
    for (int row = 0; row < x->rows(); ++row) {
      const int token = batch.token_of(x_rows, row);
      std::copy_n(x->row(row), shape.width, store.row(batch.hidden_targets[row]));
      float* kept = store.in_page(batch, token, batch.positions[token]);
      if (kept) std::copy_n(x->row(row), shape.width, kept);
    }
  }};
}

Op load_hidden(HiddenShape shape, std::shared_ptr<Units> pages, size_t offset, std::shared_ptr<Units> rows, int shift,
               TensorPtr out) {
  const HiddenStore store{shape, pages, rows, offset};
  store.check(out->width());
  require(shift > 0, "load_hidden: the shift is positive");
  return {[=](Workspace&, const Batch& batch) {
    require(batch.hidden_sources.size() == batch.token_ids.size(), "load_hidden: each token has a source");
    out->resize(batch.num_rows());
    for (int row = 0; row < out->rows(); ++row) {
      const int source = batch.hidden_sources[row];
      const float* from = source >= 0 ? store.row(source) : store.in_page(batch, row, batch.positions[row] - shift);
      require(from, "load_hidden: no page keeps this position");
      std::copy_n(from, shape.width, out->row(row));
    }
  }};
}

}  // namespace braid
