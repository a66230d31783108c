// e4m3 codes; mlxq/schemes/small_float.py has the layout. Follows scales.h.

struct Chunk {
  uint words[4];
  Factors factors;
};

METAL_FUNC Chunk load_chunk(Weight weight, uint row, uint index) {
  const device uint* codes = weight.codes + ulong(row) * ulong(weight.dims[DIM_COLUMNS] / 4u);
  const uint4 words = ((const device uint4*)codes)[index];
  Chunk chunk;
  chunk.words[0] = words.x;
  chunk.words[1] = words.y;
  chunk.words[2] = words.z;
  chunk.words[3] = words.w;
  chunk.factors = load_factors(weight, row, index);
  chunk.factors.scale *= 256.0f;
  return chunk;
}

METAL_FUNC float code_unit(uint i) {
  return 1.0f;
}

// Codes i and i + 2 share the work.
METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const uint word = chunk.words[i / 4u];
  const half2 pair = e4m3_over_256((i % 2u == 0u ? word << 7 : word >> 1) & 0x7F807F80u);
  return float(i % 4u < 2u ? pair.x : pair.y);
}
