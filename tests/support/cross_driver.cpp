// Runs one kernel call from a file, and writes the arrays back: the far side of cross.py.
// Usage: driver LIBRARY KERNEL FILE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "abi.h"

constexpr int kMostArrays = 16;

struct Array {
  int64_t start, bytes;  // in the file
  Tensor tensor;         // `data` is an offset from `start`
};

struct Header {
  int64_t inputs, outputs;
  double numbers[16];
  Array arrays[kMostArrays];
};

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  const auto kernel = reinterpret_cast<void (*)(const Call&)>(dlsym(library, arguments[2]));
  const int file = open(arguments[3], O_RDWR);
  Header header;
  if (!library || !kernel || read(file, &header, sizeof header) != sizeof header) return 1;

  // Each array gets a block of exactly its size, so that a sanitizer sees any overrun.
  const int count = header.inputs + header.outputs;
  char* blocks[kMostArrays] = {};
  Tensor tensors[kMostArrays];
  for (int i = 0; i < count; i++) {
    const Array& array = header.arrays[i];
    for (int earlier = 0; earlier < i; earlier++) {
      if (header.arrays[earlier].start == array.start) blocks[i] = blocks[earlier];
    }
    if (!blocks[i]) blocks[i] = static_cast<char*>(malloc(array.bytes));
    if (pread(file, blocks[i], array.bytes, array.start) != array.bytes) return 1;
    tensors[i] = array.tensor;
    tensors[i].data = blocks[i] + reinterpret_cast<intptr_t>(array.tensor.data);
  }
  const ParallelFor in_turn = [](int64_t count, void (*task)(void*, int64_t), void* context) {
    for (int64_t i = 0; i < count; i++) task(context, i);
  };
  kernel({tensors, tensors + header.inputs, header.numbers, in_turn});
  for (int i = 0; i < count; i++) {
    const Array& array = header.arrays[i];
    if (pwrite(file, blocks[i], array.bytes, array.start) != array.bytes) return 1;
  }
}
