// The first step of a trellis product: y = H(x * column_scales), for each product, with each 16
// inputs in the order of trellis.h's four_weights. Grid: (32, columns / 128, products).

template <typename Out, typename In, typename Indices>
METAL_FUNC void trellis_rotate(
    const device In* x,
    const device half* column_scales,
    Indices indices,
    const constant uint* dims,
    const constant uint* batch,
    device Out* y,
    uint3 position) {
  const uint columns = dims[DIM_COLUMNS];
  const uint lane = position.x;
  const uint first = position.y * 128u + 4u * lane;
  x += ulong(position.z / batch[BATCH_REPEAT]) * ulong(columns) + first;
  column_scales += ulong(expert_of(indices, position.z, dims)) * ulong(columns) + first;
  float4 values = float4(0.0f);
  UNROLL for (uint i = 0; i < 4u; i++) {
    values[i] = float(x[i]) * float(column_scales[i]);
  }
  values = hadamard_128(values, lane);
  y += ulong(position.z) * ulong(columns) + first / 16u * 16u;
  UNROLL for (uint i = 0; i < 4u; i++) {
    const uint input = first % 16u + i;
    y[input % 8u / 2u * 4u + input / 8u * 2u + input % 2u] = static_cast<Out>(values[i]);
  }
}
