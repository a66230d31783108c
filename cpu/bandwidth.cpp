// Reads its input on every thread and does almost nothing else: the bound on any product's speed.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "abi.h"

namespace {

using Words = uint64_t __attribute__((vector_size(32)));

constexpr int64_t kTaskBytes = 1 << 20;
// A core keeps more reads in flight over several streams than over one.
constexpr int kStreams = 4;
constexpr int64_t kLine = 2 * sizeof(Words);

uint64_t sum_of(const char* data, int64_t bytes) {
  const int64_t length = bytes / kStreams;
  Words total = {};
  for (int64_t at = 0; at + kLine <= length; at += kLine) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; stream++) {
      Words low, high;
      std::memcpy(&low, data + stream * length + at, sizeof low);
      std::memcpy(&high, data + stream * length + at + sizeof low, sizeof high);
      total += low + high;
    }
  }
  return total[0] + total[1] + total[2] + total[3];
}

}  // namespace

// The input has 4-byte elements and fills a multiple of 256 bytes. The output is the sum of its
// 8-byte words, so that no read can be left out.
KERNEL(read_all) {
  const auto* data = static_cast<const char*>(call.inputs[0].data);
  const int64_t bytes = call.inputs[0].size() * 4;
  std::atomic<uint64_t> total{0};
  call.parallel((bytes + kTaskBytes - 1) / kTaskBytes, [&](int64_t task) {
    const int64_t start = task * kTaskBytes;
    total += sum_of(data + start, std::min(kTaskBytes, bytes - start));
  });
  *static_cast<uint64_t*>(call.outputs[0].data) = total;
}
