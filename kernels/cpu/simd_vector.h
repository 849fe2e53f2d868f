// SIMD vectors for simd.cpp. Everything has internal linkage, so that the linker cannot hand code
// built for one instruction set to a caller built for another.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>

namespace shardopt::kernels::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

template <class T, int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};

template <class T, int kLanes>
using Vector = VectorOf<T, kLanes>::Type;

// The bits of the two 16-bit formats.
enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};

template <class V>
[[gnu::always_inline]] inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
[[gnu::always_inline]] inline void store(void* to, const V& value) {
  std::memcpy(to, &value, sizeof(V));
}

template <int kLanes, std::floating_point T>
[[gnu::always_inline]] inline Vector<T, kLanes> widen(const T* from) {
  return load<Vector<T, kLanes>>(from);
}

template <int kLanes>
[[gnu::always_inline]] inline Vector<uint32_t, kLanes> widen_bits(const void* from) {
  return __builtin_convertvector(load<Vector<uint16_t, kLanes>>(from), Vector<uint32_t, kLanes>);
}

template <int kLanes>
[[gnu::always_inline]] inline Vector<float, kLanes> widen(const BFloat16* from) {
  const Vector<uint32_t, kLanes> bits = widen_bits<kLanes>(from) << 16U;
  return load<Vector<float, kLanes>>(&bits);
}

template <int kLanes>
[[gnu::always_inline]] inline Vector<float, kLanes> widen(const Half* from) {
  using Bits = Vector<uint32_t, kLanes>;
  using Floats = Vector<float, kLanes>;
  const Bits half = widen_bits<kLanes>(from);
  const Bits exponent = half & 0x7c00U;
  // A subnormal is read with the smallest normal exponent, and its implied 1 is then subtracted.
  const Bits rebiased = ((half & 0x7fffU) << 13U) + (112U << 23U);
  const Bits lifted = rebiased + (1U << 23U);
  const Floats subnormal = load<Floats>(&lifted) - 0x1p-14F;
  Bits bits = exponent == 0 ? load<Bits>(&subnormal) : rebiased;
  bits = exponent == 0x7c00U ? bits | 0x7f800000U : bits;
  bits |= (half & 0x8000U) << 16U;
  return load<Floats>(&bits);
}

// The lanes `kPicked` of a and b, numbered through both.
template <int... kPicked, class V>
[[gnu::always_inline]] inline V shuffle(const V& a, const V& b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicked...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kPicked...});
#endif
}

// Transposes a 4×4 block; `from(i)` and `to(i)` give the address of row i.
template <class T, class From, class To>
[[gnu::always_inline]] inline void transpose_block(const From& from, const To& to) {
  using Quad = Vector<T, 4>;
  const Quad a = widen<4>(from(0));
  const Quad b = widen<4>(from(1));
  const Quad c = widen<4>(from(2));
  const Quad d = widen<4>(from(3));
  const Quad ab_low = shuffle<0, 4, 1, 5>(a, b);
  const Quad ab_high = shuffle<2, 6, 3, 7>(a, b);
  const Quad cd_low = shuffle<0, 4, 1, 5>(c, d);
  const Quad cd_high = shuffle<2, 6, 3, 7>(c, d);
  store(to(0), shuffle<0, 1, 4, 5>(ab_low, cd_low));
  store(to(1), shuffle<2, 3, 6, 7>(ab_low, cd_low));
  store(to(2), shuffle<0, 1, 4, 5>(ab_high, cd_high));
  store(to(3), shuffle<2, 3, 6, 7>(ab_high, cd_high));
}

}  // namespace
}  // namespace shardopt::kernels::cpu
