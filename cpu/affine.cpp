// The affine scheme; mlxq/schemes/affine.py has the stored layout. Built once for each BITS and
// SPAN (16 for groups of 16, else 32).
//
//   inputs   codes, scales, offsets (zeros or biases; the scales again if there are neither)
//   numbers  group, zero, whether offsets are zeros, whether they are biases
//
// `arrange` regroups each block of 32 codes into bit planes (3 bits = 2 + 1, 5 = 4 + 1, 6 = 4 + 2),
// so that a shift and a mask per plane give four codes as four bytes.
#include "rounded.h"
#include "tiles.h"

namespace {

// Calls body(width, low) for each plane: it holds bits low to low + width - 1 of every code, in
// the block's words low to low + width - 1.
template <class Body>
INLINE void for_each_plane(Body body) {
  unrolled<4>([&](auto step) LAMBDA {
    constexpr int kWidth = 8 >> step, kLow = BITS & ~(2 * kWidth - 1);
    if constexpr ((BITS & kWidth) != 0) {
      body(std::integral_constant<int, kWidth>(), std::integral_constant<int, kLow>());
    }
  });
}

INLINE void stream_to_planes(uint32_t* block) {
  Words stream[BITS], planes[BITS] = {};
  std::memcpy(stream, block, sizeof stream);
  unrolled<32>([&](auto i) LAMBDA {
    constexpr int kWord = i * BITS / 32, kShift = i * BITS % 32, kQuad = i / 4, kByte = i % 4;
    Words code = stream[kWord] >> kShift;
    if constexpr (kShift + BITS > 32) code |= stream[kWord + 1] << (32 - kShift);
    for_each_plane([&](auto width, auto low) LAMBDA {
      const Words part = code >> int(low) & ((1u << width) - 1);
      planes[low + kQuad * width / 8] |= part << (kQuad * width % 8 + 8 * kByte);
    });
  });
  std::memcpy(block, planes, sizeof planes);
}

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
    if constexpr (BITS == 8) return load<Words>(codes + Quad * kLanes);
    Words bytes = {};
    for_each_plane([&](auto width, auto low) LAMBDA {
      constexpr int kRight = Quad * width % 8 - low;
      Words word = load<Words>(codes + (low + Quad * width / 8) * kLanes);
      if constexpr (kRight >= 0)
        word >>= kRight;
      else
        word <<= -kRight;
      bytes |= word & (((1u << width) - 1) << low) * 0x01010101u;
    });
    return bytes;
  }

  INLINE Factors factors(int64_t tile, int64_t span) const {
    const Group group = group_of(tile, span);
    return {group.scale, has_biases_ ? group.bias : -group.zero * group.scale};
  }

  template <class Sink>
  INLINE void decode(int64_t tile, int64_t block, Sink sink) const {
    prefetch(tile, block);
    Group group;
    unrolled<8>([&](auto index) LAMBDA {
      constexpr int kFirst = 4 * index;
      if constexpr (kFirst % kSpan == 0) group = group_of(tile, (block * 32 + kFirst) / kSpan);
      const Words bytes = quad<index>(codes(tile, block));
      unrolled<4>([&](auto byte) LAMBDA {
        const Floats code = to_floats((Ints)(bytes >> (8 * byte) & 0xFFu));
        sink(std::integral_constant<int, kFirst + byte>(),
             (code - group.zero) * group.scale + group.bias);
      });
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
    for (int64_t b = 0; BITS != 8 && b < blocks; b++) stream_to_planes(tile + b * BITS * kLanes);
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
