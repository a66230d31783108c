// How kernels are called, by the bridge or through ctypes (mlxq/backends/cpu/eager.py mirrors it).
// Kernels include no MLX header, so they build in seconds and outlive an MLX upgrade.
#pragma once
#include <cstdint>

enum Type : int32_t { kFloat32, kFloat16, kBFloat16, kUInt8, kOther };

constexpr int kMaxAxes = 8;

struct Tensor {
  void* data;
  Type type;
  int32_t axes;
  int64_t shape[kMaxAxes];
  int64_t strides[kMaxAxes];  // in elements

  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < axes; axis++) count *= shape[axis];
    return count;
  }
  int64_t width() const { return shape[axes - 1]; }
};

// Runs task(context, i) for every i below count, on the pool's threads.
using ParallelFor = void (*)(int64_t count, void (*task)(void*, int64_t), void* context);

struct Call {
  const Tensor* inputs;
  const Tensor* outputs;
  const double* numbers;
  ParallelFor parallel_for;

  template <class Task>
  void parallel(int64_t count, Task task) const {
    parallel_for(count, [](void* context, int64_t i) { (*static_cast<Task*>(context))(i); }, &task);
  }
};

#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name) EXPORT void name(const Call& call)
