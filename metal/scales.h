// The weight of a scheme whose scales are as in mlxq/schemes/scaling.py.
// Defined before this file: GROUP and OUTER_GROUP (0 for a whole row); SCALE_KIND; HAS_OUTER;
// SCALE_TYPE and OUTER_TYPE.

#define HAS_ZERO_POINT 0
#define HAS_BIASES 0

#define KIND_E8M0 1
#define KIND_E4M3 2
#define KIND_INT8 3

struct Weight {
  const device uint* codes;
  const device SCALE_TYPE* scales;
  const device OUTER_TYPE* outer_scales;
  const constant uint* dims;
};

// Two e4m3 codes, each moved to the top of a half less one bit, as their values over 256. Through
// half and not float, because Apple's GPUs keep only half's subnormals. Adding the sign to itself
// carries it up.
METAL_FUNC half2 e4m3_over_256(uint bits) {
  return as_type<half2>(bits + (bits & 0x40004000u));
}

template <uint Group>
METAL_FUNC ulong group_of(uint row, uint index, uint columns) {
  const uint size = Group == 0u ? columns : Group;
  return Group == 0u ? ulong(row)
                     : ulong(row) * ulong((columns + size - 1u) / size) + index / (size / CHUNK);
}

METAL_FUNC Factors load_factors(Weight weight, uint row, uint index) {
  const uint columns = weight.dims[DIM_COLUMNS];
  const SCALE_TYPE stored = weight.scales[group_of<GROUP>(row, index, columns)];
  Factors factors;
#if SCALE_KIND == KIND_E8M0
  factors.scale = as_type<float>(uint(stored) << 23);
#elif SCALE_KIND == KIND_E4M3
  factors.scale = float(e4m3_over_256(uint(stored) << 7).x) * 256.0f;
#elif SCALE_KIND == KIND_INT8
  factors.scale = float(uint(stored) ^ 0x80u) - 128.0f;
#else
  factors.scale = float(stored);
#endif
#if HAS_OUTER
  factors.scale *= float(weight.outer_scales[group_of<OUTER_GROUP>(row, index, columns)]);
#endif
  factors.zero = 0.0f;
  factors.bias = 0.0f;
  return factors;
}
