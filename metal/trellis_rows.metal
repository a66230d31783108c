// y[i] = W[indices[i]] for a trellis embedding table (TrellisRows in mlxq/schemes/trellis.py), with
// BITS bits a weight. A SIMD-group decodes one group of 256. A row that does not exist reads as NaN.
// Grid: (32, columns / 256, indices).

METAL_FUNC float ring_value(const device ushort* ring, uint position) {
  uint state = 0u;
  UNROLL for (uint back = 0; back < (15u + BITS) / BITS; back++) {
    const uint bit = (position + 256u - back) % 256u * BITS;
    const uint pair = uint(ring[bit / 16u]) | (uint(ring[(bit / 16u + 1u) % (16u * BITS)]) << 16);
    state |= ((pair >> (bit % 16u)) & ((1u << BITS) - 1u)) << (back * BITS);
  }
  return float(codebook_value(state & 0xFFFFu));
}

template <typename T, typename Indices>
METAL_FUNC void trellis_rows(
    const device ushort* codes,
    const device half* signs,
    Indices indices,
    const constant uint* dims,
    device T* y,
    uint3 position) {
  const uint lane = position.x;
  const uint columns = dims[DIM_COLUMNS];
  const uint row = indices[position.z];
  const bool exists = row < dims[DIM_ROWS];
  const ulong index = ulong(exists ? row : 0u) * ulong(columns / 256u) + position.y;
  const device ushort* group = codes + index * ulong(1u + 16u * BITS);
  const float scale = exists ? float(as_type<half>(group[0])) : as_type<float>(0x7FC00000u);

  float4 low = float4(0.0f);
  float4 high = float4(0.0f);
  UNROLL for (uint i = 0; i < 4u; i++) {
    low[i] = ring_value(group + 1, 4u * lane + i);
    high[i] = ring_value(group + 1, 128u + 4u * lane + i);
  }
  const float4 front = hadamard_128(low + high, lane) * (scale * 0.7071067811865476f);
  const float4 back = hadamard_128(low - high, lane) * (scale * 0.7071067811865476f);
  y += ulong(position.z) * ulong(columns);
  UNROLL for (uint i = 0; i < 4u; i++) {
    const uint column = position.y * 256u + 4u * lane + i;
    y[column] = static_cast<T>(front[i] * float(signs[column]));
    y[column + 128u] = static_cast<T>(back[i] * float(signs[column + 128u]));
  }
}
