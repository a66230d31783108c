// The affine scheme; mlxq/schemes/affine.py has the stored layout. Built once for each BITS and
// SPAN (16 for groups of 16, else 32).
//
//   inputs   codes, scales, offsets (zeros or biases; the scales again if there are neither)
//   numbers  group, zero, whether offsets are zeros, whether they are biases
//
// `arrange` regroups the bit streams into planes.
#include "planes.h"
#include "rounded.h"
#include "tiles.h"

namespace {

class Affine {
 public:
  static constexpr int kBits = BITS, kBlock = 32, kSpan = SPAN;

  Affine(const Call& call, const Shape& shape)
      : codes_(static_cast<const uint32_t*>(call.inputs[kFirstSchemeInput].data)),
        scales_(call.inputs[kFirstSchemeInput + 1].data),
        offsets_(call.inputs[kFirstSchemeInput + 2].data),
        scale_type_(call.inputs[kFirstSchemeInput + 1].type),
        offset_type_(call.inputs[kFirstSchemeInput + 2].type),
        scale_size_(type_size(scale_type_)),
        offset_size_(type_size(offset_type_)),
        blocks_(shape.columns / kBlock),
        groups_(call.inputs[kFirstSchemeInput + 1].width()),
        // Multiplying by this divides by the spans in a group, exactly for any real row.
        per_group_(ceil_div(int64_t(1) << 40, int64_t(call.numbers[kFirstSchemeNumber]) / kSpan)),
        zero_(call.numbers[kFirstSchemeNumber + 1]),
        has_zeros_(call.numbers[kFirstSchemeNumber + 2]),
        has_biases_(call.numbers[kFirstSchemeNumber + 3]) {}

  INLINE const uint32_t* codes(int64_t tile, int64_t block) const {
    return codes_ + (tile * blocks_ + block) * (BITS * kLanes);
  }

  INLINE void prefetch(int64_t tile, int64_t block) const {
    prefetch_ahead<BITS * sizeof(Words)>(codes(tile, block));
    const int64_t group = group_offset(tile, block * (32 / kSpan));
    __builtin_prefetch(static_cast<const char*>(scales_) + group * scale_size_ + 512);
    __builtin_prefetch(static_cast<const char*>(offsets_) + group * offset_size_ + 512);
  }

  template <int Quad>
  static INLINE Words quad(const uint32_t* codes) {
    return quad_from_planes<BITS, Quad>(codes);
  }

  INLINE Factors factors(int64_t tile, int64_t span) const {
    const Group group = group_of(tile, span);
    return {group.scale, has_biases_ ? group.bias : -group.zero * group.scale};
  }

  template <class Sink>
  INLINE void decode(int64_t tile, int64_t block, Sink sink) const {
    prefetch(tile, block);
    Group group;
    for_each_code<BITS>(codes(tile, block), [&](auto i, Floats code) LAMBDA {
      if constexpr (i % kSpan == 0) group = group_of(tile, (block * 32 + i) / kSpan);
      sink(i, (code - group.zero) * group.scale + group.bias);
    });
  }

 private:
  struct Group {
    Floats scale, zero, bias;
  };

  INLINE int64_t group_offset(int64_t tile, int64_t span) const {
    return (tile * groups_ + (span * per_group_ >> 40)) * kLanes;
  }

  INLINE Group group_of(int64_t tile, int64_t span) const {
    const int64_t at = group_offset(tile, span);
    Group group = {load_floats(scales_, scale_type_, at), splat(zero_), {}};
    if (has_zeros_) group.zero = load_floats(offsets_, offset_type_, at);
    if (has_biases_) group.bias = load_floats(offsets_, offset_type_, at);
    return group;
  }

  const uint32_t* codes_;
  const void *scales_, *offsets_;
  Type scale_type_, offset_type_;
  int64_t scale_size_, offset_size_, blocks_, groups_, per_group_;
  float zero_;
  bool has_zeros_, has_biases_;
};

}  // namespace

KERNEL(arrange) {
  const Tensor* arrays = call.inputs + kFirstSchemeInput;
  const int64_t blocks = Shape(call).columns / 32;
  interleave<uint32_t>(call, arrays[0], [&](uint32_t* tile) {
    for (int64_t b = 0; BITS != 8 && b < blocks; b++)
      stream_to_planes<BITS>(tile + b * BITS * kLanes);
  });
  interleave_floats(call, arrays[1]);
  if (arrays[2].data != arrays[1].data) interleave_floats(call, arrays[2]);
}

KERNEL(product) {
  const Shape shape(call);
  const Affine scheme(call, shape);
  shape.may_round ? rounded_product(call, shape, scheme) : float_product(call, shape, scheme);
}

KERNEL(look_up) {
  const Shape shape(call);
  look_up_rows(call, shape, Affine(call, shape));
}
