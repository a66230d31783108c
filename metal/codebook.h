// 4-bit codes into a table; mlxq/schemes/codebook.py has the layout. Follows scales.h.
// Defined before this file: TABLE, its 16 values, unless they are those of e2m1.

struct Chunk {
  uint words[2];
  Factors factors;
};

METAL_FUNC Chunk load_chunk(Weight weight, uint row, uint index) {
  const device uint* codes = weight.codes + ulong(row) * ulong(weight.dims[DIM_COLUMNS] / 8u);
  const uint2 words = ((const device uint2*)codes)[index];
  Chunk chunk;
  chunk.words[0] = words.x;
  chunk.words[1] = words.y;
  chunk.factors = load_factors(weight, row, index);
  return chunk;
}

#ifdef TABLE

static constant constexpr const float kTable[16] = {TABLE};

METAL_FUNC float code_unit(uint i) {
  return 1.0f;
}

METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  return kTable[(chunk.words[i / 8u] >> (i % 8u * 4u)) & 0xFu];
}

#else

// A code's bits, moved into a half, give its value over 2^14. Codes i and i + 4 share the work.
METAL_FUNC float code_unit(uint i) {
  return 16384.0f;
}

METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const uint word = chunk.words[i / 8u] >> (i % 4u * 4u);
  const half2 pair = as_type<half2>(((word & 0x00070007u) << 9) | ((word & 0x00080008u) << 12));
  return float(i % 8u < 4u ? pair.x : pair.y);
}

#endif
