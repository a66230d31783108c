// The inner loop of large float products and of attention.
#pragma once
#include "simd.h"

// A panel is `depth` steps of kPanelVectors vectors.
constexpr int kPanelVectors = 2, kPanelLanes = kPanelVectors * kLanes;
constexpr int kPanelInputs = kRegisters == 32 ? 8 : 6;

// sums[m * sums_stride + lane] += panel[k][lane] * input(m, k), over k < depth and m < count.
// `row(m)` points at input(m, 0), and `step` floats separate one k from the next.
template <class Row>
INLINE void add_panel_products(const Floats* panel, int depth, int count, Row row, int64_t step,
                               float* sums, int sums_stride) {
  in_runs<kPanelInputs>(count, [&](int first, auto size) LAMBDA {
    constexpr int kSize = size;
    const float* inputs[kSize];
    Floats totals[kSize][kPanelVectors];
    unrolled<kSize>([&](auto m) LAMBDA {
      inputs[m] = row(first + m);
      unrolled<kPanelVectors>([&](auto v) LAMBDA {
        totals[m][v] = load<Floats>(sums + (first + m) * sums_stride + v * kLanes);
      });
    });
    for (int k = 0; k < depth; k++) {
      unrolled<kSize>([&](auto m) LAMBDA {
        const Floats value = splat(inputs[m][k * step]);
        unrolled<kPanelVectors>(
            [&](auto v) LAMBDA { totals[m][v] += panel[k * kPanelVectors + v] * value; });
      });
    }
    unrolled<kSize>([&](auto m) LAMBDA {
      unrolled<kPanelVectors>([&](auto v) LAMBDA {
        store(sums + (first + m) * sums_stride + v * kLanes, totals[m][v]);
      });
    });
  });
}
