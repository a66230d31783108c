// EXL3's encoder for the mul1 codebook: the rotation into tiles, and the search for their bits.
//
// A state is 16 bits of a tile's ring. A step of k bits keeps the low 16 - k, the node, and appends
// one of 2^k branches. Viterbi's search tries all 65536 states for every weight. This one keeps a
// beam of the cheapest paths and extends each by the four branches nearest to the weight, which a
// table finds, so its time does not grow with the rate.
//
// Forcing a narrow beam to end in the node where it began would spoil the last weights. Instead the
// search runs on into a second lap, until a path meets the node that it held one lap earlier.
//
// Costs are integers, so every instruction set and thread count gives the same bits.
#include <array>
#include <cmath>
#include <mutex>
#include <vector>

#include "tensors.h"

namespace {

constexpr int kBlock = 128, kSide = 16, kPositions = kSide * kSide, kStates = 1 << 16;
constexpr int kWindow = 4;  // the branches tried from each path

// Values are in units of 1 / kOne. These bounds keep a path's cost plus a square within 31 bits.
constexpr int kOne = 2048, kMaxTarget = 5 * kOne, kNoValue = 13 * kOne, kMaxMargin = 1 << 28;
constexpr int32_t kHopeless = 2 * kMaxMargin;

constexpr int kMaxSteps = 4 * kPositions;
constexpr int kMaxWidening = 6;
constexpr int kStride = 16;  // steps between looks at whether the ring has closed

typedef int32_t Window __attribute__((vector_size(kWindow * 4)));

// Before its rounding to float16, which is far below the error of any rate.
INLINE float mul1(uint32_t state) {
  const uint32_t hash = state * 0x83DCD12Du;
  const uint32_t pairs = (hash & 0x00FF00FFu) + (hash >> 8 & 0x00FF00FFu);
  return float(1024 + (pairs & 0xFFFF) + (pairs >> 16)) * (887.0f / 131072) - 1329.0f / 128;
}

INLINE int fixed(float value) {
  return int(std::lrint(std::clamp(value * kOne, -float(kMaxTarget), float(kMaxTarget))));
}

// Each node's branches in order of value, for steps of `bits` bits.
class Branches {
 public:
  static const Branches& of(int bits) {
    static std::once_flag built[9];
    static const Branches* tables[9];
    std::call_once(built[bits], [&] { tables[bits] = new Branches(bits); });
    return *tables[bits];
  }

  const int bits, nodes, row;  // a node's row is its branches, padded to a window
  Buffer<int32_t> entries;  // [node, row]: value << 16 | state

  // For each node, where in its row the window nearest to `target` starts.
  const uint8_t* windows(int target) const {
    const int bucket = std::clamp((target + kSpan / 2) * buckets() / kSpan, 0, buckets() - 1);
    return &starts_[bucket * nodes];
  }

 private:
  static constexpr int kSpan = 7 * kOne;  // covers the codebook
  std::vector<uint8_t> starts_;  // [bucket, node]

  int buckets() const { return row == kWindow ? 1 : 4 << bits; }

  explicit Branches(int step_bits)
      : bits(step_bits), nodes(kStates >> bits), row(std::max(1 << bits, kWindow)),
        entries(nodes * row), starts_(buckets() * nodes) {
    for (int node = 0; node < nodes; node++) {
      int32_t* sorted = &entries[node * row];
      for (int branch = 0; branch < row; branch++) {
        const int state = node << bits | branch % (1 << bits);
        sorted[branch] = (branch >> bits ? kNoValue : fixed(mul1(state))) * kStates + state;
      }
      std::sort(sorted, sorted + row);
      for (int bucket = 0, start = 0; bucket < buckets(); bucket++) {
        const int centre = (2 * bucket + 1) * kSpan / (2 * buckets()) - kSpan / 2;
        while (start + kWindow < row &&
               (sorted[start] >> 16) + (sorted[start + kWindow] >> 16) < 2 * centre) {
          start++;
        }
        starts_[bucket * nodes + node] = uint8_t(start);
      }
    }
  }
};

#if defined(ISA_AVX2) || defined(ISA_NEON)
// For each mask of lanes, the shuffle that moves them to the front: of lanes, or on NEON of bytes.
constexpr int kParts = kLanes == 4 ? 4 : 1;
constexpr auto kPackings = [] {
  std::array<std::array<uint8_t, kLanes * kParts>, 1 << kLanes> packings{};
  for (int mask = 0; mask < 1 << kLanes; mask++) {
    for (int part = 0, at = 0; part < kLanes * kParts; part++) {
      if (mask >> part / kParts & 1) packings[mask][at++] = uint8_t(part);
    }
  }
  return packings;
}();
#endif

// Stores the lanes of `costs` and `links` whose cost is at most `limit`, and counts them.
// It may overwrite a whole vector at each address.
INLINE int store_cheap(Ints costs, Ints links, int limit, int32_t* to_costs, int32_t* to_links) {
#if defined(ISA_AVX512)
  const __mmask16 mask = _mm512_cmple_epi32_mask((__m512i)costs, _mm512_set1_epi32(limit));
  store(to_costs, _mm512_mask_compress_epi32((__m512i)costs, mask, (__m512i)costs));
  store(to_links, _mm512_mask_compress_epi32((__m512i)links, mask, (__m512i)links));
  return __builtin_popcount(mask);
#elif defined(ISA_AVX2)
  const int mask = _mm256_movemask_ps((__m256)(costs <= limit));
  const auto packing = (__m256i)load_bytes(kPackings[mask].data());
  store(to_costs, _mm256_permutevar8x32_epi32((__m256i)costs, packing));
  store(to_links, _mm256_permutevar8x32_epi32((__m256i)links, packing));
  return __builtin_popcount(mask);
#elif defined(ISA_NEON)
  // One sum gives the mask, in its low four bits, and the count above them.
  const int sum = vaddvq_s32((int32x4_t)((costs <= limit) & Ints{17, 18, 20, 24}));
  const uint8x16_t packing = vld1q_u8(kPackings[sum & 15].data());
  store(to_costs, vqtbl1q_u8((uint8x16_t)costs, packing));
  store(to_links, vqtbl1q_u8((uint8x16_t)links, packing));
  return sum >> 4;
#else
  int count = 0;
  unrolled<kLanes>([&](auto lane) LAMBDA {
    to_costs[count] = costs[int(lane)];
    to_links[count] = links[int(lane)];
    count += costs[int(lane)] <= limit;
  });
  return count;
#endif
}

// Searches tiles of one rate, one after another.
class Search {
 public:
  Search(int words, int width)
      : words_(words), width_(width), capacity_(width * kMaxWidening * 2),
        tables_{&Branches::of(words / 16), &Branches::of((words + 8) / 16)},
        links_(int64_t(kMaxSteps + 1 + kWindow) * capacity_), costs_(kWindow * capacity_ + kLanes),
        offers_(kWindow * capacity_ + kLanes), offer_costs_(kWindow * capacity_ + kLanes),
        holders_(tables_[0]->nodes) {}

  // Writes the tile's words, and returns its squared error.
  float encode(const float* weights, float gain, uint16_t* tile) {
    for (int p = 0; p < kPositions; p++) targets_[p] = fixed(weights[p] * gain);
    begin();
    while (steps_ < kPositions) advance();
    for (follow_leader(); !satisfied() && steps_ < kMaxSteps; follow_leader()) {
      for (int step = 0; step < kStride; step++) advance(), close_where_met();
    }
    if (!satisfied()) {
      for (int path = 0; path < paths_; path++) close(path);
    }
    pack(tile);
    int64_t error = 0;
    for (int p = 0; p < kPositions; p++) {
      const int64_t miss = std::llrint(weights[p] * gain * kOne) - fixed(mul1(ring_[p]));
      error += miss * miss;
    }
    return float(error) / (kOne * kOne);
  }

 private:
  const Branches& table(int step) const { return *tables_[step & 1]; }

  // The paths after `steps` steps, each as its parent's index << 16 | its state.
  int32_t* links(int steps) const { return links_.get() + starts_[steps]; }

  INLINE int64_t cost_of(int step, uint16_t state) const {
    const int64_t miss = fixed(mul1(state)) - targets_[step % kPositions];
    return miss * miss;
  }

  void begin() {
    steps_ = 0, starts_[0] = 0, paths_ = width_, spent_ = 0, ring_cost_ = INT64_MAX;
    margin_ = std::max(12 * kOne * kOne >> words_ / 8, 1);
    for (int path = 0; path < paths_; path++) links(0)[path] = path, costs_[path] = 0;
  }

  void advance() {
    const int offers = int(ceil_div(paths_ * kWindow, kLanes)) * kLanes;
    starts_[steps_ + 1] = starts_[steps_] + paths_;
    gather_offers();
    const int32_t least = price_offers(offers);
    keep_cheapest(offers, least);
    spent_ += least;
    steps_++;
    // Paths in one node have the same future. Where nodes are many, such twins are slow to arise.
    if (steps_ % (words_ > 96 ? 2 : words_ > 48 ? 6 : 16) == 0) drop_twins();
  }

  void gather_offers() {
    const Branches& branches = table(steps_);
    const uint8_t* starts = branches.windows(targets_[steps_ % kPositions]);
    const int32_t *entries = branches.entries.get(), *from = links(steps_), *costs = costs_.get();
    int32_t *offers = offers_.get(), *offer_costs = offer_costs_.get();
    const size_t paths = paths_, mask = branches.nodes - 1, row = branches.row;
    for (size_t path = 0; path < paths; path++) {
      const size_t node = from[path] & mask;
      store(offers + path * kWindow, load<Window>(entries + node * row + starts[node]));
      store(offer_costs + path * kWindow, Window{} + costs[path]);
    }
    store(offers + paths * kWindow, Ints{} + kNoValue * kStates);
    store(offer_costs + paths * kWindow, Ints{} + kHopeless);
  }

  int32_t price_offers(int count) {
    const int32_t target = targets_[steps_ % kPositions], *offers = offers_.get();
    int32_t* offer_costs = offer_costs_.get();
    Ints least = Ints{} + INT32_MAX;
    for (int at = 0; at < count; at += kLanes) {
      const Ints miss = (load<Ints>(offers + at) >> 16) - target;
      const Ints cost = load<Ints>(offer_costs + at) + miss * miss;
      store(offer_costs + at, cost);
      least = cost < least ? cost : least;
    }
    int32_t result = INT32_MAX;
    for (int lane = 0; lane < kLanes; lane++) result = std::min(result, +least[lane]);
    return result;
  }

  // Few branches reach a large weight, so the beam widens before one and narrows elsewhere.
  int wanted_paths() const {
    const auto square = [&](int ahead) {
      const int target = targets_[(steps_ + ahead) % kPositions];
      return target * target >> 16;  // in 64ths
    };
    const int rarity = (4 * square(1) + 2 * square(2) + square(3)) / 14;
    const int64_t growth = 64 + rarity / 4;  // its fourth power stands in for an exponential
    return int(std::min<int64_t>(growth * growth * growth * growth * width_ / 3 >> 23,
                                 kMaxWidening * width_));
  }

  // Keeps the offers within a margin of the cheapest, steering the margin instead of sorting.
  void keep_cheapest(int count, int32_t least) {
    const int wanted = wanted_paths();
    for (int tries = 0;; tries++) {
      const int32_t margin = margin_;
      const int found = count_within(count, least + margin);
      const int64_t steered = int64_t(margin) * (found + 2 * wanted) / (2 * found + wanted);
      margin_ = int32_t(std::min<int64_t>(steered + (found < wanted), kMaxMargin));
      const bool near = std::abs(found - wanted) * 6 <= found + wanted;
      if (near || (tries >= 2 && (found <= capacity_ || margin == 0))) {
        paths_ = std::min(keep_within(count, least, margin), capacity_);
        return;
      }
    }
  }

  int count_within(int count, int32_t limit) const {
    const int32_t* offer_costs = offer_costs_.get();
    Ints over = {};
    for (int at = 0; at < count; at += kLanes) over += (limit - load<Ints>(offer_costs + at)) >> 31;
    return count + int(sum_of(to_floats(over)));
  }

  int keep_within(int count, int32_t least, int32_t margin) {
    const int32_t *offers = offers_.get(), *offer_costs = offer_costs_.get();
    int32_t *costs = costs_.get(), *to = links(steps_ + 1);
    Ints parents;
    for (int lane = 0; lane < kLanes; lane++) parents[lane] = lane / kWindow << 16;
    size_t kept = 0;
    for (int at = 0; at < count; at += kLanes, parents += kLanes / kWindow << 16) {
      const Ints link = (load<Ints>(offers + at) & 0xFFFF) | parents;
      const Ints cost = load<Ints>(offer_costs + at) - least;
      kept += store_cheap(cost, link, margin, costs + kept, to + kept);
    }
    return int(kept);
  }

  void drop_twins() {
    const int32_t* link = links(steps_);
    int32_t* costs = costs_.get();
    uint16_t* holders = holders_.data();
    const int paths = paths_, mask = table(steps_).nodes - 1;
    for (int path = 0; path < paths; path++) {
      const int node = link[path] & mask, other = holders[node];
      holders[node] = uint16_t(path);
      // One test for "the same node, and seen in this step", as only that is rare.
      if ((((link[other] & mask) ^ node) | (path - 1 - other) >> 31) != 0) continue;
      const bool better = costs[path] < costs[other];
      holders[node] = uint16_t(better ? path : other);
      costs[better ? other : path] = kHopeless;
    }
  }

  // The states of the last lap of `path`, by position.
  void trace(int path, uint16_t* states) const {
    for (int step = steps_ - 1; step >= steps_ - kPositions; step--) {
      const int32_t link = links(step + 1)[path];
      states[step % kPositions] = uint16_t(link);
      path = link >> 16;
    }
  }

  // A lap back all paths have nearly always one ancestor, so the cheapest speaks for them.
  void follow_leader() {
    const int leader = int(std::min_element(costs_.get(), costs_.get() + paths_) - costs_.get());
    trace(leader, last_lap_);
    lap_cost_ = 0;
    for (int p = 0; p < kPositions; p++) lap_cost_ += cost_of(p, last_lap_[p]);
    before_lap_ = spent_ + costs_[leader] - lap_cost_;
  }

  // Whether the best ring costs little more than the open path. Patience wears off with each step.
  bool satisfied() const {
    return ring_cost_ - lap_cost_ <= lap_cost_ * (steps_ - kPositions) / 4096;
  }

  void close_where_met() {
    const uint16_t earlier = last_lap_[(steps_ - 1) % kPositions];
    before_lap_ += cost_of(steps_ - 1, earlier);
    const int32_t *link = links(steps_), *costs = costs_.get(), mask = table(steps_).nodes - 1;
    Ints met = {};
    for (int at = 0; at < paths_; at += kLanes) {
      met |= ((load<Ints>(link + at) ^ earlier) & mask) == 0;
    }
    if (sum_of(to_floats(met)) == 0) return;
    for (int path = 0; path < paths_; path++) {
      if ((link[path] ^ earlier) & mask) continue;
      if (spent_ + costs[path] - before_lap_ < ring_cost_) close(path);
    }
  }

  // Joins the ends of the last lap of `path`, and keeps the ring if it is the best so far. Its cost
  // is found by decoding it, which is right even if the ends do not meet.
  void close(int path) {
    uint16_t states[kPositions];
    trace(path, states);
    uint16_t state = states[(steps_ - 1) % kPositions];
    int64_t cost = 0;
    for (int step = steps_; step < steps_ + kPositions; step++) {
      const int bits = table(step).bits, p = step % kPositions;
      states[p] = state = uint16_t(state << bits | (states[p] & ((1 << bits) - 1)));
      cost += cost_of(p, state);
    }
    if (cost < ring_cost_) ring_cost_ = cost, std::copy_n(states, kPositions, ring_);
  }

  // The ring runs from the top bit of each little-endian pair of words.
  void pack(uint16_t* tile) const {
    uint32_t pending = 0;
    for (int p = 0, count = 0, word = 0; p < kPositions; p++) {
      const int bits = table(p).bits;
      pending = pending << bits | (ring_[p] & ((1 << bits) - 1));
      if ((count += bits) >= 16) tile[word++ ^ 1] = uint16_t(pending >> (count -= 16));
    }
  }

  const int words_, width_, capacity_;
  const Branches* const tables_[2];  // for even and odd positions, which differ at half rates
  Buffer<int32_t> links_, costs_, offers_, offer_costs_;
  std::vector<uint16_t> holders_;  // by node: the path last seen there, perhaps long ago
  int32_t starts_[kMaxSteps + 1];  // of each step's paths in `links_`
  int32_t targets_[kPositions];
  uint16_t last_lap_[kPositions], ring_[kPositions];
  int steps_, paths_;
  int32_t margin_;
  int64_t spent_;  // what has been taken off all of `costs_`
  int64_t before_lap_;  // the cost of the leader's path up to one lap ago
  int64_t lap_cost_, ring_cost_;
};

// The unnormalized Hadamard transform down every column.
void mix_rows(float (*block)[kBlock]) {
  for (int span = 1; span < kBlock; span *= 2) {
    for (int row = 0; row < kBlock; row++) {
      if (row & span) continue;
      for (int at = 0; at < kBlock; at += kLanes) {
        float *upper = block[row] + at, *lower = block[row + span] + at;
        const Floats a = load<Floats>(upper), b = load<Floats>(lower);
        store(upper, a + b), store(lower, a - b);
      }
    }
  }
}

}  // namespace

// float32 [outputs, inputs], both multiples of 128 -> [inputs / 16, outputs / 16, 256]: the tiles
// of H W' H, each in the order of its positions.
KERNEL(rotate_tiles) {
  const int64_t outputs = call.inputs[0].shape[0], inputs = call.inputs[0].shape[1];
  const auto* weights = static_cast<const float*>(call.inputs[0].data);
  auto* tiles = static_cast<float*>(call.outputs[0].data);
  call.parallel(outputs / kBlock * (inputs / kBlock), [&](int64_t task) {
    const int64_t output = task / (inputs / kBlock) * kBlock;
    const int64_t input = task % (inputs / kBlock) * kBlock;
    alignas(64) float block[kBlock][kBlock];
    for (int row = 0; row < kBlock; row++) {
      std::copy_n(weights + (output + row) * inputs + input, kBlock, block[row]);
    }
    mix_rows(block);
    for (int row = 0; row < kBlock; row++) {
      for (int at = 0; at < row; at++) std::swap(block[row][at], block[at][row]);
    }
    mix_rows(block);
    for (int top = 0; top < kBlock; top += kSide) {
      for (int left = 0; left < kBlock; left += kSide) {
        float* tile = tiles + (input + top) * outputs + (output + left) * kSide;
        for (int p = 0; p < kPositions; p++) {
          const int row = 2 * (p >> 3 & 3) + (p & 1) + 8 * (p >> 1 & 1);
          const int column = (p >> 5) + 8 * (p >> 2 & 1);
          tile[p] = block[top + row][left + column] / kBlock;
        }
      }
    }
  });
}

// float32 [tiles, 256] -> int16 [tiles, words] and each tile's squared error, after the gain.
// The numbers are the gain and the beam's width.
KERNEL(search_tiles) {
  constexpr int kTilesPerTask = 8;
  const int64_t count = call.inputs[0].shape[0], words = call.outputs[0].width();
  const auto* weights = static_cast<const float*>(call.inputs[0].data);
  auto* tiles = static_cast<uint16_t*>(call.outputs[0].data);
  const auto gain = float(call.numbers[0]);
  auto* errors = static_cast<float*>(call.outputs[1].data);
  call.parallel(ceil_div(count, kTilesPerTask), [&](int64_t task) {
    Search search(int(words), int(call.numbers[1]));
    const int64_t last = std::min(count, (task + 1) * kTilesPerTask);
    for (int64_t i = task * kTilesPerTask; i < last; i++) {
      errors[i] = search.encode(weights + i * kPositions, gain, tiles + i * words);
    }
  });
}
