#include "kernels/ops.h"

namespace braid {
namespace {

// Writes the numbers of the k largest scores, best first. The lower number wins a tie.
void choose(const float* scores, int count, int k, float* chosen) {
  for (int expert = 0; expert < count; ++expert) {
    int place = std::min(expert, k);
    for (; place > 0 && scores[expert] > scores[int(chosen[place - 1])]; --place)
      if (place < k) chosen[place] = chosen[place - 1];
    if (place < k) chosen[place] = float(expert);
  }
}

}  // namespace

Op route(TensorPtr logits, bool renormalize, TensorPtr routing) {
  const int count = logits->width(), top_k = routing->width() / 2;
  require(routing->width() == 2 * top_k && top_k <= count, "route: a row chooses at most all experts");
  return {[=](Workspace& work, const Batch&) {
    routing->resize(logits->rows());
    work.for_rows(logits->rows(), 8 * count, [&](int row) {
      const float* scores = logits->row(row);
      float *chosen = routing->row(row), *weights = chosen + top_k;
      choose(scores, count, top_k, chosen);
      const float peak = scores[int(chosen[0])];
      float total = 0;
      for (int choice = 0; choice < top_k; ++choice) total += weights[choice] = exp(scores[int(chosen[choice])] - peak);
      if (!renormalize) {
        F32 sums{};
        for (int at = 0; at < count; at += kLanes) sums += exp(load_upto(scores + at, count - at, -kInfinity) - peak);
        total = reduce_sum(sums);
      }
      for (int choice = 0; choice < top_k; ++choice) weights[choice] /= total;
    });
  }};
}

}  // namespace braid
