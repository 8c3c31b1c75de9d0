// Vector types. Arithmetic, shifts and comparisons come from the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>

#define BRAID_INLINE inline __attribute__((always_inline))
#define BRAID_LAMBDA __attribute__((always_inline))
#define BRAID_UNROLL _Pragma("GCC unroll 16")

namespace braid {

#if defined(BRAID_AVX2)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using Half = uint16_t;  // the bits of an IEEE binary16

template <class Vector = F32>
BRAID_INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
BRAID_INLINE void store(void* to, Vector value) {
  std::memcpy(to, &value, sizeof value);
}

BRAID_INLINE F32 splat(float value) { return value - F32{}; }
BRAID_INLINE U32 splat_word(const void* from) { return load<uint32_t>(from) + U32{}; }
BRAID_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace braid
