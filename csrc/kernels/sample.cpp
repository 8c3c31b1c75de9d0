#include "kernels/sample.h"

#include <cmath>

namespace braid {
namespace {

// A row of scores, padded to whole vectors with a value that never wins.
struct Scores {
  float* values;
  int count;

  F32 at(int index) const { return load(values + index); }

  // NaN if any score is.
  float peak() const {
    F32 peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
    I32 broken{};
    for (int index = 0; index < count; index += kLanes) {
      peaks[0] = max(at(index), peaks[0]);
      std::swap(peaks[0], peaks[1]);
      broken |= at(index) != at(index);
    }
    return any(broken) ? NAN : reduce_max(max(peaks[0], peaks[1]));
  }

  // Sums term(scores) in short float runs, so that the error does not grow with the vocabulary.
  template <class Term>
  double sum(Term term) const {
    double total = 0;
    for (int begin = 0; begin < count; begin += 512) {
      F32 sums{};
      for (int index = begin; index < std::min(count, begin + 512); index += kLanes) sums += term(at(index));
      total += reduce_sum(sums);
    }
    return total;
  }

  double sum_above(float floor) const {
    return sum([=](F32 scores) { return scores > floor ? scores : F32{}; });
  }

  int first_equal(float value) const {
    int index = 0;
    while (!any(at(index) == value)) index += kLanes;
    while (values[index] != value) ++index;
    return index;
  }

  // The k best indices, the worst of them last. The lower index wins a tie.
  std::vector<int> best(int k, bool sorted) const {
    const auto better = [&](int a, int b) { return values[a] > values[b] || (values[a] == values[b] && a < b); };
    std::vector<int> kept;
    float floor = -kInfinity;
    bool full = false;
    const auto trim = [&] {
      std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end(), better);
      kept.resize(k);
      floor = values[kept.back()], full = true;
    };
    for (int index = 0; index < count; index += kLanes) {
      if (full && !any(at(index) > floor)) continue;
      for (int each = index; each < std::min(count, index + kLanes); ++each)
        if (!full || values[each] > floor) kept.push_back(each);
      if (int(kept.size()) >= 2 * k + 64) trim();
    }
    trim();
    if (sorted) std::ranges::sort(kept, better);
    return kept;
  }
};

BRAID_INLINE U32 scramble(U32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

// The token with the largest weight / noise among those whose weight is above `floor`. The noise is -log(1 - u),
// which is at least u: nearly all tokens are ruled out by that bound, without a logarithm.
int race(const Scores& weights, float floor, uint64_t key) {
  int winner = -1;
  double record = 0;
  for (int index = 0; index < weights.count; index += kLanes) {
    const I32 allowed = weights.at(index) > floor;
    if (!any(allowed)) continue;
    const U32 bits = scramble(scramble(U32(lane_numbers() + index) ^ uint32_t(key)) + uint32_t(key >> 32)) >> 1;
    const I32 hopeful = allowed & (weights.at(index) >= to_float(I32(bits)) * float(record * 0x1p-31 * 0.999));
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane]) continue;
      const double score = weights.values[index + lane] / -std::log1p(-(bits[lane] + 0.5) * 0x1p-31);
      if (score > record) record = score, winner = index + lane;
    }
  }
  return winner;
}

int choose(const Scores& scores, float peak, const Draw& draw) {
  if (draw.temperature == 0) return scores.first_equal(peak);
  const float sharpness = 1 / draw.temperature;
  for (int index = 0; index < scores.count; index += kLanes)
    store(scores.values + index, exp((scores.at(index) - peak) * sharpness));

  float least = draw.min_p;  // the best token's weight is 1
  if (draw.top_k > 0 && draw.top_k < scores.count)
    least = std::max(least, scores.values[scores.best(draw.top_k, false).back()]);
  float floor = least > 0 ? std::nextafter(least, 0.0f) : 0;
  if (draw.top_p >= 1) return race(scores, floor, draw.key);

  // A winner outside the nucleus rules out all tokens as light as itself. Racing the rest with the same noise ends
  // with the nucleus's own winner, after a few rounds.
  const double nucleus = draw.top_p * scores.sum_above(floor);
  for (;;) {
    const int winner = race(scores, floor, draw.key);
    floor = scores.values[winner];
    if (scores.sum_above(floor) < nucleus) return winner;
  }
}

void describe(const Scores& logits, float peak, int num_logprobs, Sample& sample) {
  const float log_total = float(std::log(logits.sum([=](F32 scores) { return exp(scores - peak); })));
  const auto logprob = [&](int token) { return logits.values[token] - peak - log_total; };
  const float own = logits.values[sample.token];
  sample.logprob = logprob(sample.token);
  sample.rank = 1 + int(logits.sum([=](F32 scores) { return scores > own ? splat(1) : F32{}; }));
  if (num_logprobs < 0) {
    sample.top_logprobs.resize(logits.count);
    for (int token = 0; token < logits.count; ++token) sample.top_logprobs[token] = logprob(token);
  } else if (num_logprobs > 0) {
    sample.top_tokens = logits.best(std::min(num_logprobs, logits.count), true);
    for (const int token : sample.top_tokens) sample.top_logprobs.push_back(logprob(token));
  }
}

Sample sample_row(const Scores& logits, float* spare, const Draw& draw) {
  const int padded = round_up(logits.count, kLanes);
  std::fill(logits.values + logits.count, logits.values + padded, -kInfinity);
  Sample sample;
  const float peak = logits.peak();
  if (!std::isfinite(peak)) return sample;

  const bool adjusted =
      !draw.biases.empty() || !draw.repeated.empty() || !draw.penalties.empty() || !draw.allowed.empty();
  if (draw.given_token >= 0) {
    sample.token = draw.given_token;
  } else if (draw.temperature == 0 && !adjusted) {
    sample.token = logits.first_equal(peak);
  } else {
    std::copy_n(logits.values, padded, spare);
    for (const auto& [token, bias] : draw.biases) spare[token] += bias;
    for (const int token : draw.repeated)
      spare[token] = spare[token] > 0 ? spare[token] / draw.repetition_penalty : spare[token] * draw.repetition_penalty;
    for (const auto& [token, penalty] : draw.penalties) spare[token] -= penalty;
    for (int first = 0; !draw.allowed.empty() && first < logits.count; first += kLanes) {
      const I32 bits = int(load<uint16_t>(&draw.allowed[first / 16 * 2])) >> (first % 16 + lane_numbers()) & 1;
      store(spare + first, bits != 0 ? load(spare + first) : splat(-kInfinity));
    }
    const Scores scores{spare, logits.count};
    const float adjusted_peak = adjusted ? scores.peak() : peak;
    if (!std::isfinite(adjusted_peak)) return sample;
    sample.token = choose(scores, adjusted_peak, draw);
  }
  if (draw.num_logprobs) describe(logits, peak, *draw.num_logprobs, sample);
  return sample;
}

void check(const Draw& draw, int vocabulary) {
  const auto known = [=](int token) { require(token >= 0 && token < vocabulary, "a token is outside the vocabulary"); };
  for (const auto& [token, bias] : draw.biases) known(token);
  for (const int token : draw.repeated) known(token);
  for (const auto& [token, penalty] : draw.penalties) known(token);
  require(draw.allowed.empty() || draw.allowed.size() >= size_t(round_up(vocabulary, 32)) / 8, "a mask is too short");
  if (draw.given_token != -1) known(draw.given_token);
  require(draw.temperature == 0 || (draw.temperature > 1e-30f && draw.temperature < 1e30f),
          "the temperature is out of range");
  require(draw.top_p > 0 && draw.min_p >= 0 && draw.min_p <= 1, "top_p or min_p is out of range");
}

}  // namespace

std::vector<Sample> sample(Workspace& work, const Tensor& logits, const std::vector<Draw>& draws) {
  require(draws.size() == size_t(logits.rows()), "sample: each row of logits has a draw");
  for (const Draw& draw : draws) check(draw, logits.width());
  std::vector<Sample> samples(draws.size());
  float* spare = work.scratch[0].reserve<float>(work.pool.size() * logits.stride());
  work.pool.run(logits.rows(), [&](int row, int worker) {
    samples[row] = sample_row({logits.row(row), logits.width()}, spare + worker * logits.stride(), draws[row]);
  });
  return samples;
}

}  // namespace braid
