// y = x W^T for up to INPUTS products at once, which share one read and one decode of the weights.
// Gathered products should be sorted by expert: each run of one expert takes a pass of its own.
// Grid: (32, stored rows / OUTPUTS, products / INPUTS rounded up).

template <typename T, typename Indices>
METAL_FUNC void few_rows(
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
  const uint end = min((position.z + 1u) * INPUTS, batch[BATCH_COUNT]);

  uint first = position.z * INPUTS;
  while (first < end) {
    const uint expert = expert_of(indices, first, weight.dims);
    uint last = first;
    while (last + 1u < end && expert_of(indices, last + 1u, weight.dims) == expert) {
      last++;
    }
    const uint row = expert * weight.dims[DIM_STORED_ROWS] + output;

    // A short run repeats its last input, which keeps branches out of the loop.
    ulong starts[INPUTS];
    UNROLL for (uint m = 0; m < INPUTS; m++) {
      starts[m] = ulong(min(first + m, last) / batch[BATCH_REPEAT]) * ulong(columns);
    }

    float totals[INPUTS * OUTPUTS] = {0.0f};
    for (uint index = lane; index < columns / CHUNK; index += 32u) {
      Chunk chunks[OUTPUTS];
      float offsets[OUTPUTS];
      UNROLL for (uint r = 0; r < OUTPUTS; r++) {
        chunks[r] = load_chunk(weight, row + r, index);
        const Factors factors = chunks[r].factors;
        offsets[r] = HAS_ZERO_POINT ? -factors.zero * factors.scale : factors.bias;
      }
      UNROLL for (uint i = 0; i < CHUNK; i++) {
        float weights[OUTPUTS];
        UNROLL for (uint r = 0; r < OUTPUTS; r++) {
          const float unit = chunks[r].factors.scale * code_unit(i);
          weights[r] = fma(chunk_code(chunks[r], i), unit, offsets[r]);
        }
        UNROLL for (uint m = 0; m < INPUTS; m++) {
          const float value = float(x[starts[m] + ulong(index) * CHUNK + i]);
          UNROLL for (uint r = 0; r < OUTPUTS; r++) {
            totals[m * OUTPUTS + r] = fma(weights[r], value, totals[m * OUTPUTS + r]);
          }
        }
      }
    }

    UNROLL for (uint m = 0; m < INPUTS; m++) {
      UNROLL for (uint r = 0; r < OUTPUTS; r++) {
        const float total = simd_sum(totals[m * OUTPUTS + r]);
        if (lane == 0u && first + m <= last && output + r < rows) {
          y[ulong(first + m) * ulong(rows) + output + r] = static_cast<T>(total);
        }
      }
    }
    first = last + 1u;
  }
}
