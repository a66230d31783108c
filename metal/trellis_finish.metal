// The last step of a linear trellis product: add up the parts of `sums` [parts, products, stored
// rows], then y = H(sum) * row_scales. Grid: (32, stored rows / 128, products).

template <typename T, typename Sum>
METAL_FUNC void trellis_finish(
    const device Sum* sums,
    const device half* row_scales,
    const constant uint* dims,
    const constant uint* batch,
    device T* y,
    uint3 position) {
  const uint lane = position.x;
  const uint first = position.y * 128u;
  float4 total = float4(0.0f);
  for (uint part = 0; part < batch[BATCH_SPLITS]; part++) {
    const ulong row = ulong(part * batch[BATCH_COUNT] + position.z) * ulong(dims[DIM_STORED_ROWS]);
    UNROLL for (uint i = 0; i < 4u; i++) {
      total[i] += float(sums[row + first + 4u * lane + i]);
    }
  }
  y += ulong(position.z) * ulong(dims[DIM_ROWS]);
  write_outputs<T>(total, row_scales, y, first, dims[DIM_ROWS], lane);
}
