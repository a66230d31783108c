// e4m3 codes with a scale for each row; mlxq/schemes/small_float.py has the layout.
// Defined before this file: SCALE_TYPE.

#define HAS_ZERO_POINT 0
#define HAS_BIASES 0

struct Weight {
  const device uint* codes;
  const device SCALE_TYPE* scales;
  const device SCALE_TYPE* offsets;  // unused
  const constant uint* dims;
};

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
  // A code's bits, moved into a half, give its value over 256.
  chunk.factors.scale = float(weight.scales[row]) * 256.0f;
  chunk.factors.zero = 0.0f;
  chunk.factors.bias = 0.0f;
  return chunk;
}

METAL_FUNC float code_unit(uint i) {
  return 1.0f;
}

// Through half and not float, because Apple's GPUs keep only half's subnormals. Codes i and i + 2
// share the work. The sign lands one bit too low, and adding it to itself carries it up.
METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const uint word = chunk.words[i / 4u];
  const uint bits = (i % 2u == 0u ? word << 7 : word >> 1) & 0x7F807F80u;
  const half2 pair = as_type<half2>(bits + (bits & 0x40004000u));
  return float(i % 4u < 2u ? pair.x : pair.y);
}
