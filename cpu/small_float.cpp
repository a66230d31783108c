// e4m3 codes with a scale for each row; mlxq/schemes/small_float.py has the stored layout.
//
//   inputs   codes, scales
#include "tiles.h"

namespace {

// A code's bits, moved into a float16, give its value over 256, subnormals included.
INLINE Floats decode_e4m3(const uint8_t* codes) {
#if defined(ISA_AVX512)
  const Shorts extended = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(codes));
#elif defined(ISA_AVX2)
  const Shorts extended = (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes)));
#else
  typedef int8_t SignedBytes __attribute__((vector_size(kLanes)));
  const Shorts extended = __builtin_convertvector(load<SignedBytes>(codes), Shorts);
#endif
  const Shorts halves = extended << 7 & 0xBFFF;  // the extension put the sign in two bits
  return load_float16(&halves);
}

class SmallFloat {
 public:
  static constexpr int kBlock = 32;

  SmallFloat(const Call& call, const Shape& shape)
      : codes_(static_cast<const uint8_t*>(call.inputs[kFirstSchemeInput].data)),
        scales_(call.inputs[kFirstSchemeInput + 1].data),
        scale_type_(call.inputs[kFirstSchemeInput + 1].type),
        columns_(shape.columns) {}

  template <class Sink>
  INLINE void decode(int64_t tile, int64_t block, Sink sink) const {
    const uint8_t* codes = codes_ + (tile * columns_ + block * kBlock) * kLanes;
    prefetch_ahead<kBlock * kLanes>(codes);
    const Floats scale = load_floats(scales_, scale_type_, tile * kLanes) * 256.0f;
    unrolled<kBlock>([&](auto i) LAMBDA { sink(i, decode_e4m3(codes + i * kLanes) * scale); });
  }

 private:
  const uint8_t* codes_;
  const void* scales_;
  Type scale_type_;
  int64_t columns_;
};

}  // namespace

KERNEL(arrange) {
  Tensor bytes = call.inputs[kFirstSchemeInput];
  bytes.shape[1] *= 4;
  interleave<uint8_t>(call, bytes, [](uint8_t*) {});
}

KERNEL(product) {
  const Shape shape(call);
  float_product(call, shape, SmallFloat(call, shape));
}

KERNEL(look_up) {
  const Shape shape(call);
  look_up_rows(call, shape, SmallFloat(call, shape));
}
