// The instruction set of this build, and the arithmetic that is built on its primitives.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#if defined(BRAID_AVX512)
#include "simd/avx512.h"
#elif defined(BRAID_AVX2)
#include "simd/avx2.h"
#elif defined(BRAID_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace braid {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class Integer>
constexpr Integer ceil_div(Integer value, std::type_identity_t<Integer> unit) {
  return (value + unit - 1) / unit;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> unit) {
  return ceil_div(value, unit) * unit;
}

// `max` and `min` return `b` where `a` is NaN.
BRAID_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
BRAID_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
BRAID_INLINE F32 abs(F32 value) { return F32(U32(value) & 0x7fffffff); }

BRAID_INLINE I32 lane_numbers() {
  I32 numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Folds the lanes as a balanced tree.
template <class Vector, class Combine>
BRAID_INLINE auto reduce(Vector value, Combine combine) {
  BRAID_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vector partner;
    BRAID_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ distance];
    value = combine(value, partner);
  }
  return +value[0];  // the plus makes a value of what may be a reference to a lane
}

template <class Vector>
BRAID_INLINE auto reduce_sum(Vector value) {
  return reduce(value, [](Vector a, Vector b) BRAID_LAMBDA { return a + b; });
}

BRAID_INLINE float reduce_max(F32 value) {
  return reduce(value, [](F32 a, F32 b) BRAID_LAMBDA { return max(a, b); });
}

// Loads the first `count` floats, or a whole vector if there are more. Tails thus take the arithmetic of the rest.
BRAID_INLINE F32 load_upto(const float* from, int count, float filler = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  F32 value = splat(filler);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

// Returns the largest magnitude, or NaN if any number is. Magnitudes are ordered as their bits are, with NaN last.
BRAID_INLINE float largest_magnitude(const float* values, int count) {
  const auto larger = [](I32 a, I32 b) BRAID_LAMBDA { return a > b ? a : b; };
  I32 largest{};
  for (int at = 0; at < count; at += kLanes) largest = larger(I32(abs(load_upto(values + at, count - at))), largest);
  return std::bit_cast<float>(reduce(largest, larger));
}

// Stores the first `count` lanes, or all if there are fewer.
BRAID_INLINE void store_upto(float* to, int count, F32 value) {
  if (count >= kLanes) [[likely]] {
    store(to, value);
    return;
  }
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Adding this leaves a small float's nearest integer in the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23f;

BRAID_INLINE I32 round_to_int(F32 value) { return I32(U32(value + kRounder) - U32(splat(kRounder))); }

// The only exponential in the kernels: within 3e-7 relatively, 0 below -80 and constant above 88. The early zero
// keeps slow subnormal numbers out of later products.
BRAID_INLINE F32 exp(F32 x) {
  // exp(x) = 2^power * exp(rest), where power is the integer nearest to x / ln 2, and exp(rest) is a Taylor series.
  const F32 bounded = min(splat(88), max(splat(-80), x));
  const F32 shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const F32 power = shifted - kRounder;
  // ln 2 in two parts; the first is short enough for its product to be exact.
  const F32 rest = fma(power, splat(-1.42860682e-6f), fma(power, splat(-0.693145752f), bounded));
  F32 series = splat(1.0f / 720);
  BRAID_UNROLL
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, rest, splat(term));
  return x < -80 ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

BRAID_INLINE float exp(float x) { return exp(splat(x))[0]; }
BRAID_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }
BRAID_INLINE F32 silu(F32 x) { return x / (1 + exp(-x)); }

// Returns x times the normal distribution's function, by formula 7.1.26 of Abramowitz and Stegun.
BRAID_INLINE F32 gelu(F32 x) {
  const F32 t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  F32 series = splat(1.061405429f);
  BRAID_UNROLL
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  const F32 tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

// Returns GELU's approximation by tanh, written with (1 + tanh(y)) / 2 = sigmoid(2 y).
BRAID_INLINE F32 gelu_tanh(F32 x) { return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x)); }

// Returns the nearest E4M3 code, or the largest finite one.
BRAID_INLINE I32 round_to_e4m3(F32 value) {
  const U32 magnitude = U32(min(abs(value), splat(448)));
  // A normal number has its exponent's bias moved from 127 to 7, and its mantissa rounded to 3 bits, ties to even.
  const U32 normal = (magnitude - (120 << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  const I32 code = magnitude < (121 << 23) ? round_to_int(F32(magnitude) * 512) : I32(normal);
  return code | (I32(value) >> 31 << 7);
}

// Returns the sum of the squares. Each lane sums its own in order, and then the lanes are folded.
BRAID_INLINE float sum_of_squares(const float* values, int count) {
  F32 sums{};
  for (int at = 0; at < count; at += kLanes) {
    const F32 some = load_upto(values + at, count - at);
    sums = fma(some, some, sums);
  }
  return reduce_sum(sums);
}

}  // namespace braid
