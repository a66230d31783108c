// Blocks of 32 codes as bit planes (3 bits = 2 + 1, 5 = 4 + 1, 6 = 4 + 2), so that a shift and a
// mask per plane give four codes as four bytes. mlxq/schemes/planes.py has the layout.
#pragma once
#include "simd.h"

// Calls body(width, low) for each plane: it holds bits low to low + width - 1 of every code, in
// the block's words low to low + width - 1.
template <int Bits, class Body>
INLINE void for_each_plane(Body body) {
  unrolled<4>([&](auto step) LAMBDA {
    constexpr int kWidth = 8 >> step, kLow = Bits & ~(2 * kWidth - 1);
    if constexpr ((Bits & kWidth) != 0) {
      body(std::integral_constant<int, kWidth>(), std::integral_constant<int, kLow>());
    }
  });
}

// Regroups a tile's block, in which each lane has a bit stream.
template <int Bits>
INLINE void stream_to_planes(uint32_t* block) {
  Words stream[Bits], planes[Bits] = {};
  std::memcpy(stream, block, sizeof stream);
  unrolled<32>([&](auto i) LAMBDA {
    constexpr int kWord = i * Bits / 32, kShift = i * Bits % 32, kQuad = i / 4, kByte = i % 4;
    Words code = stream[kWord] >> kShift;
    if constexpr (kShift + Bits > 32) code |= stream[kWord + 1] << (32 - kShift);
    for_each_plane<Bits>([&](auto width, auto low) LAMBDA {
      const Words part = code >> int(low) & ((1u << width) - 1);
      planes[low + kQuad * width / 8] |= part << (kQuad * width % 8 + 8 * kByte);
    });
  });
  std::memcpy(block, planes, sizeof planes);
}

// Codes 4 * Quad to 4 * Quad + 3 of each lane, a byte each.
template <int Bits, int Quad>
INLINE Words quad_from_planes(const uint32_t* block) {
  if constexpr (Bits == 8) return load<Words>(block + Quad * kLanes);
  Words bytes = {};
  for_each_plane<Bits>([&](auto width, auto low) LAMBDA {
    constexpr int kRight = Quad * width % 8 - low;
    Words word = load<Words>(block + (low + Quad * width / 8) * kLanes);
    if constexpr (kRight >= 0)
      word >>= kRight;
    else
      word <<= -kRight;
    bytes |= word & (((1u << width) - 1) << low) * 0x01010101u;
  });
  return bytes;
}

// Calls body(i, code) for each of the block's columns.
template <int Bits, class Body>
INLINE void for_each_code(const uint32_t* block, Body body) {
  unrolled<8>([&](auto quad) LAMBDA {
    constexpr int kFirst = 4 * quad;
    const Words bytes = quad_from_planes<Bits, quad>(block);
    unrolled<4>([&](auto byte) LAMBDA {
      body(std::integral_constant<int, kFirst + byte>(),
           to_floats((Ints)(bytes >> (8 * byte) & 0xFFu)));
    });
  });
}
