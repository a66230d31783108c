// y = x W^T for one row of x per product. Neighbouring lanes read neighbouring chunks, and the
// loop has no barrier. A SIMD-group makes OUTPUTS outputs, which share each load of an input.
// Grid: (32, stored rows / OUTPUTS, products).

template <typename T, typename Indices>
METAL_FUNC void one_row(
    Weight weight,
    const device T* x,
    Indices indices,
    const constant uint* batch,
    device T* y,
    uint3 position) {
  const uint rows = weight.dims[DIM_ROWS];
  const uint columns = weight.dims[DIM_COLUMNS];
  const uint lane = position.x;
  const uint output = position.y * OUTPUTS;
  const uint product = position.z;
  const uint row = expert_of(indices, product, weight.dims) * weight.dims[DIM_STORED_ROWS] + output;
  x += ulong(product / batch[BATCH_REPEAT]) * ulong(columns);

  float totals[OUTPUTS] = {0.0f};
  for (uint index = lane; index < columns / CHUNK; index += 32u) {
    const device T* values = x + ulong(index) * CHUNK;
    float inputs[CHUNK];
    float sum = 0.0f;
    UNROLL for (uint i = 0; i < CHUNK; i++) {
      const float value = float(values[i]);
      sum += value;
      inputs[i] = value * code_unit(i);
    }
    UNROLL for (uint r = 0; r < OUTPUTS; r++) {
      const Chunk chunk = load_chunk(weight, row + r, index);
      float partial = HAS_ZERO_POINT ? -chunk.factors.zero * sum : 0.0f;
      UNROLL for (uint i = 0; i < CHUNK; i++) {
        partial = fma(chunk_code(chunk, i), inputs[i], partial);
      }
      totals[r] = fma(chunk.factors.scale, partial, totals[r]);
      if (HAS_BIASES) {
        totals[r] = fma(chunk.factors.bias, sum, totals[r]);
      }
    }
  }
  UNROLL for (uint r = 0; r < OUTPUTS; r++) {
    const float total = simd_sum(totals[r]);
    if (lane == 0u && output + r < rows) {
      y[ulong(product) * ulong(rows) + output + r] = static_cast<T>(total);
    }
  }
}
