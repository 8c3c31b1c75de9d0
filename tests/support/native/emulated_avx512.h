// Forced into every source by `make test-avx512`: the AVX-512 intrinsics in use, lane by lane as Intel defines them, so
// that the 16-lane kernels can be tested on a processor with only AVX2.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#define BRAID_EMULATED
#define __builtin_cpu_supports(feature) true

namespace emulated {

// Returns a vector's bytes as an array of items.
template <class Item, class Vector>
auto items(Vector vector) {
  return std::bit_cast<std::array<Item, sizeof vector / sizeof(Item)>>(vector);
}

// Returns the vector whose item i is lane(i).
template <class Vector, class Item, class Lane>
Vector build(Lane lane) {
  std::array<Item, sizeof(Vector) / sizeof(Item)> result;
  for (size_t at = 0; at < result.size(); ++at) result[at] = Item(lane(at));
  return std::bit_cast<Vector>(result);
}

template <class Vector, class From, class To>
[[gnu::noinline]] Vector convert(auto from) {
  return build<Vector, To>([all = items<From>(from)](size_t at) { return all[at]; });
}

[[gnu::noinline]] inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return build<__m512, float>([&](size_t at) { return __builtin_fmaf(a[at], b[at], c[at]); });
}

[[gnu::noinline]] inline int signs(__m512i vector) {
  const auto all = items<int32_t>(vector);
  int mask = 0;
  for (size_t at = 0; at < all.size(); ++at)
    if (all[at] < 0) mask |= 1 << at;
  return mask;
}

[[gnu::noinline]] inline __m512i gather(__m512i indices, const uint32_t* table) {
  return build<__m512i, uint32_t>([table, all = items<int32_t>(indices)](size_t at) { return table[all[at]]; });
}

[[gnu::noinline]] inline __m128i saturate(__m512i vector) {
  return build<__m128i, int8_t>([all = items<int32_t>(vector)](size_t at) { return std::clamp(all[at], -128, 127); });
}

[[gnu::noinline]] inline __m512i shuffle(__m512i table, __m512i indices) {
  return build<__m512i, int8_t>([bytes = items<int8_t>(table), all = items<int8_t>(indices)](size_t at) {
    return all[at] < 0 ? 0 : bytes[at / 16 * 16 + (all[at] & 15)];
  });
}

[[gnu::noinline]] inline __m512i dpbusd(__m512i sums, __m512i a, __m512i b) {
  return build<__m512i, uint32_t>(
      [all = items<uint32_t>(sums), x = items<uint8_t>(a), y = items<int8_t>(b)](size_t at) {
        uint32_t sum = all[at];
        for (size_t byte = 4 * at; byte < 4 * at + 4; ++byte) sum += x[byte] * y[byte];
        return sum;
      });
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#undef _mm512_i32gather_epi32
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_movepi32_mask emulated::signs
#define _mm512_cvtepu8_epi32 emulated::convert<__m512i, uint8_t, int32_t>
#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int8_t, int32_t>
#define _mm512_cvtepu16_epi32 emulated::convert<__m512i, uint16_t, int32_t>
#define _mm512_cvtph_ps emulated::convert<__m512, _Float16, float>
#define _mm512_cvtps_ph(value, to_nearest) emulated::convert<__m256i, float, _Float16>(value)
#define _mm512_cvtsepi32_epi8 emulated::saturate
#define _mm512_i32gather_epi32(indices, table, four) emulated::gather(indices, table)
#define _mm512_broadcast_i32x4(part) std::bit_cast<__m512i>(std::array<decltype(part), 4>{part, part, part, part})
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_dpbusd_epi32 emulated::dpbusd
