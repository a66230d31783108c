// e4m3 codes with scales; mlxq/schemes/small_float.py has the stored layout. Built once for each
// SPAN (32 if groups are multiples of that, else 16).
//
//   inputs   codes, then as in scales.h
#include "scales.h"

namespace {

class SmallFloat {
 public:
  static constexpr int kBlock = 32;

  SmallFloat(const Call& call, const Shape& shape)
      : codes_(static_cast<const uint8_t*>(call.inputs[kFirstSchemeInput].data)),
        scales_(call),
        columns_(shape.columns) {}

  template <class Sink>
  INLINE void decode(int64_t tile, int64_t block, Sink sink) const {
    const uint8_t* codes = codes_ + (tile * columns_ + block * kBlock) * kLanes;
    prefetch_ahead<kBlock * kLanes>(codes);
    Floats scale;
    unrolled<kBlock>([&](auto i) LAMBDA {
      if constexpr (i % SPAN == 0) scale = scales_.at(tile, block * kBlock + i) * 256.0f;
      sink(i, e4m3_over_256(codes + i * kLanes) * scale);
    });
  }

 private:
  const uint8_t* codes_;
  Scales scales_;
  int64_t columns_;
};

}  // namespace

KERNEL(arrange) {
  Tensor bytes = call.inputs[kFirstSchemeInput];
  bytes.shape[1] *= 4;
  interleave<uint8_t>(call, bytes, [](uint8_t*) {});
  Scales::arrange(call);
}

KERNEL(product) {
  const Shape shape(call);
  float_product(call, shape, SmallFloat(call, shape));
}

KERNEL(look_up) {
  const Shape shape(call);
  look_up_rows(call, shape, SmallFloat(call, shape));
}
