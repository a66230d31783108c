// Rotated inputs times Q, for up to INPUTS products that share one decode. A SIMD-group makes the
// 16 outputs of one column of tiles, and its loop has no barrier.
//
// A linear layer divides its inputs into batch[BATCH_SPLITS] parts, to fill the GPU, and leaves
// float sums [parts, products, stored rows] for trellis_finish. Gathered experts fill it anyway, so
// their threadgroups of 8 SIMD-groups finish 128 outputs themselves, which saves a dispatch.
// Grid: (32, stored rows / 16, parts * (products / INPUTS rounded up)).

// totals[m * 4 + output] gets this lane's share, over blocks `from` to `to` of 128 inputs.
METAL_FUNC void add_products(
    const device uint* codes,
    const device float* x,
    uint columns,
    uint tile_column,
    uint first,
    uint last,
    uint from,
    uint to,
    uint lane,
    thread float* totals) {
  // A short run repeats its last input, which keeps branches out of the loop.
  ulong starts[INPUTS];
  UNROLL for (uint m = 0; m < INPUTS; m++) {
    starts[m] = ulong(min(first + m, last)) * ulong(columns / 4u);
  }
  const device float4* inputs = (const device float4*)x;
  for (uint block = from; block < to; block++) {
    const uint tile = block * 8u + lane / 4u;
    const Quarter quarter =
        load_quarter(codes, ulong(tile_column) * ulong(columns / 16u) + tile, lane);
    UNROLL for (uint g = 0; g < 4u; g++) {
      float4 weights[4];
      UNROLL for (uint output = 0; output < 4u; output++) {
        weights[output] = four_weights(quarter, output, g);
      }
      UNROLL for (uint m = 0; m < INPUTS; m++) {
        const float4 values = inputs[starts[m] + ulong(tile) * 4u + g];
        UNROLL for (uint output = 0; output < 4u; output++) {
          UNROLL for (uint i = 0; i < 4u; i++) {
            totals[m * 4u + output] = fma(weights[output][i], values[i], totals[m * 4u + output]);
          }
        }
      }
    }
  }
}

// The sum over the 8 lanes that hold the same quarter of their tiles.
METAL_FUNC float across_tiles(float value) {
  value += simd_shuffle_xor(value, ushort(4));
  value += simd_shuffle_xor(value, ushort(8));
  return value + simd_shuffle_xor(value, ushort(16));
}

METAL_FUNC void trellis_linear(
    const device uint* codes,
    const device float* x,
    const constant uint* dims,
    const constant uint* batch,
    device float* y,
    uint3 position) {
  const uint lane = position.x;
  const uint count = batch[BATCH_COUNT];
  const uint parts = batch[BATCH_SPLITS];
  const uint part = position.z % parts;
  const uint first = position.z / parts * INPUTS;
  const uint last = min(first + INPUTS, count) - 1u;
  const uint blocks = dims[DIM_COLUMNS] / 128u;
  const uint from = blocks * part / parts;
  const uint to = blocks * (part + 1u) / parts;

  float totals[INPUTS * 4] = {0.0f};
  add_products(codes, x, dims[DIM_COLUMNS], position.y, first, last, from, to, lane, totals);
  UNROLL for (uint m = 0; m < INPUTS; m++) {
    UNROLL for (uint output = 0; output < 4u; output++) {
      const float total = across_tiles(totals[m * 4u + output]);
      if (lane < 4u && first + m <= last) {
        const ulong start = ulong(part * count + first + m) * ulong(dims[DIM_STORED_ROWS]);
        y[start + position.y * 16u + output_place(lane, output)] = total;
      }
    }
  }
}

// `sums` holds INPUTS * 128 floats.
template <typename T, typename Indices>
METAL_FUNC void trellis_experts(
    const device uint* codes,
    const device half* row_scales,
    const device float* x,
    Indices indices,
    const constant uint* dims,
    const constant uint* batch,
    device T* y,
    threadgroup float* sums,
    uint3 position) {
  const uint lane = position.x;
  const uint member = position.y % 8u;
  const uint stored_rows = dims[DIM_STORED_ROWS];
  const uint columns = dims[DIM_COLUMNS];
  const uint begin = position.z * INPUTS;
  const uint end = min(begin + INPUTS, batch[BATCH_COUNT]);

  uint first = begin;
  while (first < end) {
    const uint expert = expert_of(indices, first, dims);
    uint last = first;
    while (last + 1u < end && expert_of(indices, last + 1u, dims) == expert) {
      last++;
    }
    const uint tile_column = expert * (stored_rows / 16u) + position.y;
    float totals[INPUTS * 4] = {0.0f};
    add_products(codes, x, columns, tile_column, first, last, 0u, columns / 128u, lane, totals);
    UNROLL for (uint m = 0; m < INPUTS; m++) {
      UNROLL for (uint output = 0; output < 4u; output++) {
        const float total = across_tiles(totals[m * 4u + output]);
        if (lane < 4u && first + m <= last) {
          sums[(first + m - begin) * 128u + member * 16u + output_place(lane, output)] = total;
        }
      }
    }
    first = last + 1u;
  }

  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint product = begin + member;
  if (product < end) {
    const threadgroup float* own = sums + member * 128u + 4u * lane;
    write_outputs<T>(
        float4(own[0], own[1], own[2], own[3]),
        row_scales + ulong(expert_of(indices, product, dims)) * ulong(stored_rows),
        y + ulong(product) * ulong(dims[DIM_ROWS]),
        position.y / 8u * 128u,
        dims[DIM_ROWS],
        lane);
  }
}
