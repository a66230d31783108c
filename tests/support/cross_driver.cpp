// Runs one kernel call from a file, in place: the far side of cross.py, under qemu.
// Usage: driver LIBRARY KERNEL FILE
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

struct Header {
  int64_t inputs, outputs;
  double numbers[16];
  Tensor tensors[16];  // `data` is an offset into the file
};

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  const auto kernel = reinterpret_cast<void (*)(const Call&)>(dlsym(library, arguments[2]));
  const int file = open(arguments[3], O_RDWR);
  if (!library || !kernel || file < 0) return 1;
  const auto size = lseek(file, 0, SEEK_END);
  char* base = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  Header header = *reinterpret_cast<Header*>(base);
  for (Tensor& tensor : header.tensors)
    tensor.data = base + reinterpret_cast<intptr_t>(tensor.data);
  const ParallelFor in_turn = [](int64_t count, void (*task)(void*, int64_t), void* context) {
    for (int64_t i = 0; i < count; i++) task(context, i);
  };
  kernel({header.tensors, header.tensors + header.inputs, header.numbers, in_turn});
}
