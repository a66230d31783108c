// Products with float weights of type WEIGHT_TYPE. They stay in plain rows, because some
// architectures read a layer's `weight` directly.
#include "product.h"

namespace {

constexpr int kTaskRows = 32, kRows = 4, kInputs = kRegisters == 32 ? 6 : 3;

template <int Inputs>
void multiply(const Tensor& weight, const int64_t* starts, int64_t columns, const float* const* x,
              float* results) {
  const int64_t whole = columns / kLanes * kLanes;
  const void* data = weight.data;
  Floats totals[Inputs][kRows] = {};
  for (int64_t k = 0; k < whole; k += kLanes) {
    Floats inputs[Inputs];
    unrolled<Inputs>([&](auto m) LAMBDA { inputs[m] = load<Floats>(x[m] + k); });
    // The next rows, in order: memory is fastest read as a single stream.
    const int size = type_size(WEIGHT_TYPE);
    const char* ahead = static_cast<const char*>(data) + (starts[0] + kRows * (columns + k)) * size;
    for (int at = 0; at < kRows * kLanes * size; at += 64) __builtin_prefetch(ahead + at);
    unrolled<kRows>([&](auto r) LAMBDA {
      const Floats weights = load_floats(data, WEIGHT_TYPE, starts[r] + k);
      unrolled<Inputs>([&](auto m) LAMBDA { totals[m][r] += weights * inputs[m]; });
    });
  }
  unrolled<Inputs>([&](auto m) LAMBDA {
    unrolled<kRows>([&](auto r) LAMBDA { results[m * kTaskRows + r] = sum_of(totals[m][r]); });
  });
  for (int r = 0; whole < columns && r < kRows; r++) {
    float tail[kLanes];
    read_floats(weight, starts[r] + whole, columns - whole, tail);
    for (int m = 0; m < Inputs; m++) {
      for (int64_t k = whole; k < columns; k++) {
        results[m * kTaskRows + r] += tail[k - whole] * x[m][k];
      }
    }
  }
}

}  // namespace

KERNEL(product) {
  const Shape shape(call);
  const FloatInputs inputs(call, shape);
  run_tasks<kTaskRows>(call, shape, [&](const Task& task, float* results) {
    const float* x[kMostProducts];
    inputs.find(task, x);
    in_runs<kInputs>(task.count, [&](int first, auto size) {
      for (int row = 0; row < task.rows; row += kRows) {
        int64_t starts[kRows];  // where the rows end, the last one stands in for those missing
        for (int r = 0; r < kRows; r++) {
          starts[r] = (task.first_row + std::min(row + r, task.rows - 1)) * shape.columns;
        }
        multiply<size>(call.inputs[kFirstSchemeInput], starts, shape.columns, x + first,
                       results + first * kTaskRows + row);
      }
    });
  });
}
