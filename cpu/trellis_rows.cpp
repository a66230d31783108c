// Lookups in a trellis embedding table (TrellisRows in mlxq/schemes/trellis.py).
//
//   inputs   codes, signs
//   numbers  bits a weight
#include "product.h"
#include "trellis_codebook.h"

constexpr int kRing = 256;

KERNEL(look_up) {
  const Shape shape(call);
  const int bits = call.numbers[kFirstSchemeNumber];
  const int64_t groups = shape.columns / kRing;
  const auto* indices = static_cast<const uint32_t*>(call.inputs[1].data);
  const Tensor &codes = call.inputs[kFirstSchemeInput], &signs = call.inputs[kFirstSchemeInput + 1];
  over_rows(call, call.inputs[1].size() * groups, kRing * 8, [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; at++) {
      const uint32_t row = indices[at / groups];
      const bool exists = row < shape.rows;  // one that does not reads as NaN
      const uint16_t* group = static_cast<const uint16_t*>(codes.data) +
                              ((exists ? row : 0) * groups + at % groups) * (1 + 16 * bits);
      const Floats scale = exists ? widen_halves(Words{} + group[0]) : splat(NAN);

      // Starting 16 symbols early, at the ring's end, fills the first state.
      uint32_t states[kRing], state = 0;
      for (int i = kRing - 16; i < 2 * kRing; i++) {
        const int bit = i % kRing * bits;
        const uint32_t low = group[1 + bit / 16], high = group[1 + (bit / 16 + 1) % (16 * bits)];
        state = state << bits | ((low | high << 16) >> bit % 16 & ((1u << bits) - 1));
        states[i % kRing] = state & 0xFFFF;
      }
      float values[kRing];
      for (int i = 0; i < kRing; i += kLanes) {
        store(values + i, codebook_values<2>(load<Words>(states + i)) * scale);
      }
      hadamard<kRing>(values);
      for (int i = 0; i < kRing; i += kLanes) {
        const Floats sign = load_floats(signs.data, kFloat16, at % groups * kRing + i);
        store(values + i, load<Floats>(values + i) * sign);
      }
      write_floats(call.outputs[0], at * kRing, kRing, values);
    }
  });
}
