// All that depends on the CPU: switching fibers, and flushing subnormals as Apple GPUs do
// (those of float and bfloat, but not those of half).

#if defined(__x86_64__)

// Six registers, the return address, and the slot that a call would have pushed.
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
enum { FLUSH_SUBNORMALS = 0x8040 };  // MXCSR.FTZ and DAZ

__attribute__((naked)) static void switch_stack(void **save, void *resume) {
  __asm__(
      "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
      "mov %rsp, (%rdi)\n"
      "mov %rsi, %rsp\n"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
      "ret");
}

static u64 float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(mode); }

// Kernels call this to round to bfloat (nearest, ties to even). Older libgcc lacks it.
__bf16 __truncsfbf2(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  u32 rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, (unsigned short)(rounded >> 16));
}

#elif defined(__aarch64__)

// x19 to x30 and d8 to d15; x30 is the return address.
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
enum { FLUSH_SUBNORMALS = 1 << 24 };  // FPCR.FZ

__attribute__((naked)) static void switch_stack(void **save, void *resume) {
  __asm__(
      "sub sp, sp, #160\n"
      "stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]\n"
      "stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]\n"
      "stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]\n"
      "stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]\n"
      "mov x2, sp; str x2, [x0]\n"
      "mov sp, x1\n"
      "ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]\n"
      "ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]\n"
      "ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]\n"
      "ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]\n"
      "add sp, sp, #160\n"
      "ret");
}

static u64 float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static void set_float_mode(u64 mode) { __builtin_arm_wsr64("fpcr", mode); }

#else
#error "The Metal emulator runs on x86-64 and arm64."
#endif
