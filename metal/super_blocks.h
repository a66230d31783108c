// Integer codes with quantized scales; mlxq/schemes/super_blocks.py has the layout.
// Defined before this file: BITS.

#define HAS_ZERO_POINT (BITS == 3 || BITS == 6)
#define HAS_BIASES (!HAS_ZERO_POINT)

struct Weight {
  const device uint* codes;
  const device uint16_t* steps;
  const device half* scales;
  const constant uint* dims;
};

struct Chunk {
  uint quads[4];  // four codes each, as bytes
  Factors factors;
};

METAL_FUNC Chunk load_chunk(Weight weight, uint row, uint index) {
  const ulong block = ulong(row) * ulong(weight.dims[DIM_COLUMNS] / 32u) + index / 2u;
  const uint second = index % 2u;  // which half of the block
  const device uint* planes = weight.codes + block * BITS;
  Chunk chunk;
#if BITS >= 4
  const uint fours[2] = {planes[2u * second], planes[2u * second + 1u]};
#endif
#if BITS & 2
  const uint twos = planes[(BITS & 4) + second];
#endif
#if BITS & 1
  const uint folded = uint(((const device ushort*)planes)[2u * (BITS - 1) + second]);
  const uint ones = folded | (folded << 12);
#endif
  UNROLL for (uint q = 0; q < 4u; q++) {
    uint quad = 0u;
#if BITS >= 4
    quad |= (fours[q / 2u] >> (q % 2u * 4u)) & 0x0F0F0F0Fu;
#endif
#if BITS & 2
    quad |= ((twos >> (2u * q)) & 0x03030303u) << (BITS & 4);
#endif
#if BITS & 1
    quad |= ((ones >> q) & 0x01010101u) << (BITS - 1);
#endif
    chunk.quads[q] = quad;
  }

  const uint pair = uint(weight.steps[block]);
#if HAS_ZERO_POINT
  const float multiple = float(((pair >> (8u * second)) & 0xFFu) ^ 0x80u) - 128.0f;
  chunk.factors.scale = float(weight.scales[block / 8u]) * multiple;
  chunk.factors.zero = float(1 << (BITS - 1));
  chunk.factors.bias = 0.0f;
#else
  const uint multiple = BITS == 2 ? (pair >> (8u * second)) & 0xFu : pair & 0xFFu;
  const uint least = BITS == 2 ? (pair >> (8u * second + 4u)) & 0xFu : pair >> 8;
  const half2 scales = ((const device half2*)weight.scales)[block / 8u];
  chunk.factors.scale = float(scales.x) * float(multiple);
  chunk.factors.zero = 0.0f;
  chunk.factors.bias = -float(scales.y) * float(least);
#endif
  return chunk;
}

// As in affine.h: a half whose bits are a small integer is that integer over 2^24.
METAL_FUNC float code_unit(uint i) {
  return 16777216.0f;
}

METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const half2 pair = as_type<half2>((chunk.quads[i / 4u] >> (i % 2u * 8u)) & 0x00FF00FFu);
  return float(i % 4u < 2u ? pair.x : pair.y);
}
