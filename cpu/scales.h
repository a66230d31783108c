// Scales for groups of columns; mlxq/schemes/scaling.py has the stored layout.
//
//   inputs   after the codes: scales, outer scales (the scales again if there are none)
//   numbers  group, kind, outer group (0 if there are none)
#pragma once
#include "tiles.h"

// A code's bits, moved into a float16, give its value over 256, subnormals included.
INLINE Floats e4m3_over_256(const uint8_t* codes) {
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

class Scales {
 public:
  explicit Scales(const Call& call)
      : inner_(call.inputs[kFirstSchemeInput + 1], call.numbers[kFirstSchemeNumber]),
        outer_(call.inputs[kFirstSchemeInput + 2], call.numbers[kFirstSchemeNumber + 2]),
        kind_(Kind(int(call.numbers[kFirstSchemeNumber + 1]))),
        has_outer_(call.numbers[kFirstSchemeNumber + 2]) {}

  static void arrange(const Call& call) {
    const Tensor* arrays = call.inputs + kFirstSchemeInput;
    interleave_floats(call, arrays[1]);
    if (arrays[2].data != arrays[1].data) interleave_floats(call, arrays[2]);
  }

  INLINE void prefetch(int64_t tile, int64_t column) const {
    __builtin_prefetch(inner_.data + inner_.offset(tile, column) * inner_.size + 512);
  }

  INLINE Floats at(int64_t tile, int64_t column) const {
    const int64_t offset = inner_.offset(tile, column);
    const Floats scale = kind_ == kFloat ? load_floats(inner_.data, inner_.type, offset)
                                         : from_bytes(inner_.data + offset);
    if (!has_outer_) return scale;
    return scale * load_floats(outer_.data, outer_.type, outer_.offset(tile, column));
  }

 private:
  enum Kind { kFloat, kE8M0, kE4M3, kInt8 };

  struct Level {
    const uint8_t* data;
    Type type;
    int64_t size, groups;
    int64_t per_group;  // multiplying by this divides by the group, exactly for any real row

    Level(const Tensor& tensor, int64_t group)
        : data(static_cast<const uint8_t*>(tensor.data)),
          type(tensor.type),
          size(type_size(type)),
          groups(tensor.width()),
          per_group(group ? ceil_div(int64_t(1) << 40, group / 16) : 0) {}

    INLINE int64_t offset(int64_t tile, int64_t column) const {
      return (tile * groups + ((column >> 4) * per_group >> 40)) * kLanes;
    }
  };

  INLINE Floats from_bytes(const uint8_t* bytes) const {
    if (kind_ == kE4M3) return e4m3_over_256(bytes) * 256.0f;
    const Words wide = load_bytes(bytes);
    return kind_ == kE8M0 ? (Floats)(wide << 23) : to_floats((Ints)(wide << 24) >> 24);
  }

  Level inner_, outer_;
  Kind kind_;
  bool has_outer_;
};
