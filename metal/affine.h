// The affine scheme; mlxq/schemes/affine.py has the layout.
// Defined before this file: BITS; GROUP (0 for a whole row); HAS_ZEROS and HAS_BIASES, which say
// what `offsets` holds; SCALE_TYPE and OFFSET_TYPE.

#define HAS_ZERO_POINT (!HAS_BIASES)

struct Weight {
  const device uint* codes;
  const device SCALE_TYPE* scales;
  const device OFFSET_TYPE* offsets;
  const constant uint* dims;
};

struct Chunk {
  uint words[(BITS + 1) / 2];
  Factors factors;
};

METAL_FUNC Chunk load_chunk(Weight weight, uint row, uint index) {
  const uint columns = weight.dims[DIM_COLUMNS];
  const device uint* codes = weight.codes + ulong(row) * ulong(columns / 32u * BITS);
  Chunk chunk;
#if BITS == 4
  const uint2 words = ((const device uint2*)codes)[index];
  chunk.words[0] = words.x;
  chunk.words[1] = words.y;
#elif BITS == 8
  const uint4 words = ((const device uint4*)codes)[index];
  chunk.words[0] = words.x;
  chunk.words[1] = words.y;
  chunk.words[2] = words.z;
  chunk.words[3] = words.w;
#elif BITS % 2 == 0
  UNROLL for (uint i = 0; i < BITS / 2; i++) {
    chunk.words[i] = codes[index * (BITS / 2) + i];
  }
#else
  // At odd widths every other chunk starts in the middle of a word.
  const device ushort* pieces = (const device ushort*)codes + index * BITS;
  UNROLL for (uint i = 0; i < BITS / 2; i++) {
    chunk.words[i] = uint(pieces[2 * i]) | (uint(pieces[2 * i + 1]) << 16);
  }
  chunk.words[BITS / 2] = uint(pieces[BITS - 1]);
#endif

#if GROUP == 0
  const ulong group = ulong(row);
#else
  const ulong group = ulong(row) * ulong((columns + GROUP - 1u) / GROUP) + index / (GROUP / CHUNK);
#endif
  chunk.factors.scale = float(weight.scales[group]);
  chunk.factors.zero = HAS_ZEROS ? float(weight.offsets[group]) : float(weight.dims[DIM_SCHEME]);
  chunk.factors.bias = HAS_BIASES ? float(weight.offsets[group]) : 0.0f;
  return chunk;
}

// Codes are masked where they lie, which saves a shift for each weight. code_unit undoes their
// position; the one-row kernel applies it to the inputs, once for all its outputs.
#if 8 % BITS == 0

// A half whose bits are a small integer is that integer over 2^24, and Apple's GPUs keep half's
// subnormals. So one mask serves a code in each half of a word, and no integer is converted.
METAL_FUNC float code_unit(uint i) {
  return as_type<float>((127u + 24u - i * BITS % 8u) << 23);
}

METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const uint place = i * BITS % 32u;
  const uint mask = (((1u << BITS) - 1u) * 0x00010001u) << (place % 8u);
  const half2 pair = as_type<half2>((chunk.words[i * BITS / 32u] >> (place & 8u)) & mask);
  return float(place < 16u ? pair.x : pair.y);
}

#else

METAL_FUNC float code_unit(uint i) {
  const uint shift = i * BITS % 32u;
  return shift + BITS > 32u ? 1.0f : as_type<float>((127u - shift) << 23);
}

METAL_FUNC float chunk_code(const thread Chunk& chunk, uint i) {
  const uint word = i * BITS / 32u;
  const uint shift = i * BITS % 32u;
  const uint mask = (1u << BITS) - 1u;
  if (shift + BITS > 32u) {
    return float(((chunk.words[word] >> shift) | (chunk.words[word + 1] << (32u - shift))) & mask);
  }
  return float(chunk.words[word] & (mask << shift));
}

#endif
