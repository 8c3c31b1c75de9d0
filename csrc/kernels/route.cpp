// The router of a mixture of experts: which experts each row takes, and with what weights.
#include "kernels/ops.h"

namespace braid {
namespace {

// Writes the numbers of the k largest scores, best first. The lower number wins a tie.
void choose(const float* scores, int count, int k, float* chosen) {
  for (int expert = 0; expert < count; ++expert) {
    // An insertion sort that keeps only the first k places.
    int place = std::min(expert, k);
    while (place > 0 && scores[expert] > scores[int(chosen[place - 1])]) {
      if (place < k) chosen[place] = chosen[place - 1];
      --place;
    }
    if (place < k) chosen[place] = float(expert);
  }
}

// Rules out the experts of all but the best groups. A group is worth the sum of its two best scores.
void keep_best_groups(const Router& router, float* scores, int count, float* spare) {
  const int size = count / router.num_groups;
  float* worths = spare;
  float* kept = spare + router.num_groups;
  for (int group = 0; group < router.num_groups; ++group) {
    float best[2];
    const float* members = scores + group * size;
    choose(members, size, 2, best);
    worths[group] = members[int(best[0])] + members[int(best[1])];
  }
  choose(worths, router.num_groups, router.top_groups, kept);
  for (int group = 0; group < router.num_groups; ++group)
    if (std::find(kept, kept + router.top_groups, float(group)) == kept + router.top_groups)
      std::fill_n(scores + group * size, size, -kInfinity);
}

// Writes one row's chosen experts and their weights. `spare` has room for three rows of logits.
void route_row(const Router& router, const float* logits, int count, float* spare, float* chosen, float* weights) {
  float* shares = spare;                            // an expert's weight is its share divided by `total`
  float* scores = spare + round_up(count, kLanes);  // these decide the choice
  float total = 1;
  if (router.sigmoid) {
    for (int at = 0; at < count; at += kLanes) store(shares + at, sigmoid(load_upto(logits + at, count - at)));
  } else {
    const float max_logit = *std::max_element(logits, logits + count);
    F32 sums{};
    for (int at = 0; at < count; at += kLanes) {
      store(shares + at, exp(load_upto(logits + at, count - at, -kInfinity) - max_logit));
      sums += load(shares + at);
    }
    total = reduce_sum(sums);
  }
  for (int expert = 0; expert < count; ++expert)
    scores[expert] = router.bias.empty() ? logits[expert] : shares[expert] / total + router.bias[expert];
  I32 is_nan{};
  for (int at = 0; at < count; at += kLanes) {
    const F32 some = load_upto(scores + at, count - at);
    is_nan |= some != some;
  }
  if (router.top_groups < router.num_groups) keep_best_groups(router, scores, count, scores + count);
  choose(scores, count, router.top_k, chosen);
  if (router.renormalize) {
    total = 1e-20f;
    for (int choice = 0; choice < router.top_k; ++choice) total += shares[int(chosen[choice])];
  }
  if (any(is_nan)) total = kNan;  // since an expert with such a score may not be among the chosen
  for (int choice = 0; choice < router.top_k; ++choice)
    weights[choice] = shares[int(chosen[choice])] / total * router.scale;
}

}  // namespace

Op route(TensorPtr logits, Router router, std::optional<TensorPtr> shared_logit, TensorPtr routing) {
  const int count = logits->width();
  const int num_chosen = shared_logit ? router.top_k + 1 : router.top_k;
  require(router.top_k > 0 && router.top_k <= count && routing->width() == 2 * num_chosen &&
              (router.bias.empty() || int(router.bias.size()) == count),
          "route: the shapes differ");
  require(router.top_groups > 0 && (router.top_groups == router.num_groups ||
                                    (router.top_groups < router.num_groups && count % router.num_groups == 0 &&
                                     count / router.num_groups >= 2 && !router.bias.empty())),
          "route: groups are equal, with two or more experts that have a bias");
  return {[=](Workspace& work, const Batch&) {
    require(!shared_logit || (*shared_logit)->rows() == logits->rows(), "route: the row counts differ");
    routing->resize(logits->rows());
    const size_t stride = 3 * logits->stride();
    float* spare = work.scratch.primary.reserve<float>(logits->rows() * stride);
    work.for_rows(logits->rows(), 8 * count, [&](int row) {
      float* chosen = routing->row(row);
      float* weights = chosen + num_chosen;
      route_row(router, logits->row(row), count, spare + row * stride, chosen, weights);
      if (shared_logit) {  // the shared expert is numbered after the routed ones, and is every row's last choice
        const float logit = (*shared_logit)->row(row)[0];
        chosen[router.top_k] = float(count);
        weights[router.top_k] = sigmoid(splat(logit))[0];
      }
    });
  }};
}

}  // namespace braid
