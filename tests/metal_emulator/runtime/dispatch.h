// What a caller hands to runtime.c. launch.py has the same layout.
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long u64;

enum { MAX_BUFFERS = 31 };
enum { INPUT, OUTPUT, FILLED_OUTPUT, THREADGROUP };

typedef struct {
  u8 *data;
  u64 size;
  u32 kind, element_size;
  u64 loads, bytes_loaded;  // results
} Buffer;

typedef struct {
  Buffer buffers[MAX_BUFFERS];
  u32 grid[3], threadgroup[3];
  u64 max_iterations;
  u64 operations, barriers;    // results, summed over all threads
  int fault_line, fault_slot;  // results; 0 and -1 if unknown
  char fault[256];             // empty on success
} Dispatch;

typedef void Kernel(const u64 *buffers, const void *attributes);

void emu_dispatch(Kernel *kernel, Dispatch *dispatch);
