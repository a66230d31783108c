// Runs one dispatch without Python, so that the tests can run arm64 builds under qemu.
// Usage: driver RUNTIME.so KERNEL.so. Reads a Dispatch and then the bytes of each buffer from
// standard input, and writes them back in the same form.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "dispatch.h"

static void *load(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  return library;
}

int main(int argc, char **argv) {
  Dispatch dispatch;
  if (argc != 3 || fread(&dispatch, sizeof dispatch, 1, stdin) != 1) return 2;
  for (Buffer *b = dispatch.buffers; b < dispatch.buffers + MAX_BUFFERS; b++) {
    b->data = malloc(b->size + 1);
    if (!b->data || fread(b->data, 1, b->size, stdin) != b->size) return 2;
  }

  load("libm.so.6");
  __typeof__(emu_dispatch) *run = dlsym(load(argv[1]), "emu_dispatch");
  run(dlsym(load(argv[2]), "emu_entry"), &dispatch);

  fwrite(&dispatch, sizeof dispatch, 1, stdout);
  for (Buffer *b = dispatch.buffers; b < dispatch.buffers + MAX_BUFFERS; b++)
    fwrite(b->data, 1, b->size, stdout);
  return 0;
}
