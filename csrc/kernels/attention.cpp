// Attention in tiles of scores that never leave the cache. The softmax is taken online, and the backward pass computes
// the scores and the dropout mask again, so nothing of size queries x keys is stored.
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/activation.h"
#include "kernels/integer_matmul.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "kernels/parts.h"
#include "kernels/random.h"
#include "runtime/scratch.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kQueries = 48, kKeys = 256;  // of a tile, at most
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One head of one sample.
struct Head {
  const Attention& a;
  const AttentionTensors& t;
  Index sample, head;

  template <class Value>
  Value* row(const Rows<Value>& tensor, Index index) const {
    return tensor.data + sample * tensor.sample_stride + head * tensor.head_stride + index * tensor.row_stride;
  }
  Head for_keys() const { return {a, t, sample, head / (a.heads / a.key_heads)}; }
  Index flat(Index query) const { return (sample * a.heads + head) * a.queries + query; }
  float* statistics(Index query) const { return t.statistics + 2 * flat(query); }

  // Under a causal mask, no query of the tile sees the later keys.
  Range visible(Range keys, Range queries) const {
    return a.causal ? Range{keys.begin, std::clamp(queries.end, keys.begin, keys.end)} : keys;
  }

  FULLTILT_INLINE Ints is_masked(const std::uint8_t* mask, Index at, int lanes) const {
    return (load_bytes(mask + at, lanes) != 0) == (a.mask_hides ? -1 : 0);
  }

  // Applies the bias and the masks to a row of scores, and fills it up to whole vectors with minus infinity.
  void finish_scores(Index query, Range keys, float* scores) const {
    if (t.bias.data) {
      const float* bias = row(t.bias, query) + keys.begin;
      for_each_vector(keys.size(),
                      [&](Index at, int lanes) { store(scores + at, load(scores + at) + load(bias + at, lanes)); });
    }
    if (t.mask.data) {
      const std::uint8_t* mask = row(t.mask, query) + keys.begin;
      for_each_vector(keys.size(), [&](Index at, int lanes) {
        store(scores + at, is_masked(mask, at, lanes) ? splat(a.fill) : load(scores + at));
      });
    }
    const Index seen = visible(keys, {query, query + 1}).size();
    for (Index at = seen / kLanes * kLanes; at < keys.size(); at += kLanes) {
      store(scores + at, lane_numbers() < static_cast<int>(seen - at) ? load(scores + at) : splat(-kInfinity));
    }
  }
};

// The dropout factors along one row of scores.
class ScoreDropout {
 public:
  ScoreDropout(const Head& h, Index query, Index first_key) : factor_(h.a.dropout) {
    const auto row = static_cast<std::uint32_t>(h.a.first_sample * h.a.heads * h.a.queries + h.flat(query));
    places_ = (lane_places() + static_cast<std::uint32_t>(first_key)) * kStep + random_bits(h.a.seed, row);
  }

  FULLTILT_INLINE Vec next() { return factor_(scramble(std::exchange(places_, places_ + kLanes * kStep))); }

 private:
  static constexpr std::uint32_t kStep = 0x9e3779b9;

  DropoutFactor factor_;
  Bits places_;
};

// A row of only minus infinity must not become NaN by the subtraction.
float shift_for(float largest) { return largest == -kInfinity ? 0 : largest; }

void scale_row(const float* from, float factor, float* to, Index size) {
  for_each_vector(size, [=](Index at, int lanes) { store(to + at, factor * load(from + at, lanes), lanes); });
}

// Turns a row of scores into weights, relative to the largest score so far. Returns the factor for the earlier sums.
float weigh(const Head& h, Index query, Range keys, float* scores, float& largest, float& sum) {
  const Index width = round_up(keys.size(), kLanes);
  Vec most = splat(largest), total{};
  for (Index at = 0; at < width; at += kLanes) most = maximum(most, load(scores + at));
  const float before = std::exchange(largest, largest_lane(most)), shift = shift_for(largest);
  if (h.a.dropout > 0) {
    ScoreDropout dropout(h, query, keys.begin);
    for (Index at = 0; at < width; at += kLanes) {
      const Vec weight = exp_of_negative(load(scores + at) - shift);
      total += weight;
      store(scores + at, weight * dropout.next());
    }
  } else {
    for (Index at = 0; at < width; at += kLanes) {
      const Vec weight = exp_of_negative(load(scores + at) - shift);
      total += weight;
      store(scores + at, weight);
    }
  }
  const float rescale = keys.begin == 0 ? 0 : exp_of_negative(splat(before - shift))[0];
  sum = sum * rescale + sum_lanes(total);
  return rescale;
}

// Turns a row of scores into the weights that the values had, and `slopes` from the weights' gradient into the scores'.
void differentiate(const Head& h, Index query, Range keys, float mean_slope, float* scores, float* slopes) {
  const float shift = h.statistics(query)[0], inverse = h.statistics(query)[1];
  const bool drops = h.a.dropout > 0;
  ScoreDropout dropout(h, query, keys.begin);
  for (Index at = 0; at < keys.size(); at += kLanes) {
    const Vec weight = exp_of_negative(load(scores + at) - shift) * inverse;
    const Vec kept = drops ? weight * dropout.next() : weight;
    const Vec slope = kept * load(slopes + at);
    // One of a few keys may have all the weight. Its slope cancels exactly only against a mean of these very numbers.
    if (h.a.keys <= kLanes) mean_slope = sum_lanes(kept == 0 ? Vec{} : slope);
    store(scores + at, kept);
    store(slopes + at, slope - weight * mean_slope);
  }
  // A weight of 0 gives a slope of 0, unless the row has a NaN, as one that is wholly masked does.
  if (!h.t.mask.data || (h.a.fill == -kInfinity && (h.a.empty_rows_are_zero || std::isfinite(mean_slope)))) return;
  const std::uint8_t* mask = h.row(h.t.mask, query) + keys.begin;
  for_each_vector(keys.size(), [&](Index at, int lanes) {
    store(slopes + at, h.is_masked(mask, at, lanes) ? Vec{} : load(slopes + at));
  });
}

float dot(const float* a, const float* b, Index size) {
  Vec sum{};
  for_each_vector(size, [&](Index at, int lanes) { sum = fma(load(a + at, lanes), load(b + at, lanes), sum); });
  return sum_lanes(sum);
}

struct Sizes {
  Index keys, key_tiles, score_stride, depth_stride, value_stride;
  Index across_room, down_room;  // for a tile of keys or of values in integers, either way round

  explicit Sizes(const Attention& a)
      : keys(even_block(a.keys, kKeys, kPanel)),
        key_tiles(ceil_div(a.keys, keys)),
        score_stride(padded_stride(keys)),
        depth_stride(padded_stride(a.depth)),
        value_stride(padded_stride(a.value_depth)),
        across_room(RoundedRight::room(a.in_integers, std::max(a.depth, a.value_depth), keys)),
        down_room(RoundedRight::room(a.in_integers, keys, std::max(a.depth, a.value_depth))) {}
};

}  // namespace

void attention_forward(const Attention& a, const AttentionTensors& t) {
  const Sizes s(a);
  const Index heads = a.batch * a.heads, rows = even_block(a.queries, kQueries, 6), tiles = ceil_div(a.queries, rows);
  const Index parts = std::min(tiles, ceil_div(heads < 4 * thread_count() ? 4 * thread_count() : 1, heads));
  run_tasks(heads * parts, [&](Index task) {
    const Head h{a, t, task / parts / a.heads, task / parts % a.heads}, shared = h.for_keys();
    const auto buffers = scratch(s.key_tiles * a.depth * s.score_stride, a.keys * s.value_stride, rows * s.score_stride,
                                 rows * s.value_stride, s.key_tiles * (s.across_room + s.down_room));
    float *const keys_across = buffers[0], *const values = buffers[1], *const scores = buffers[2],
                 *const sums = buffers[3];
    const auto tile_of = [&](Range keys) { return keys_across + keys.begin / s.keys * a.depth * s.score_stride; };
    Range{0, a.keys}.for_each_block(s.keys, [&](Range keys) {
      pack_columns(shared.row(t.key, keys.begin), t.key.row_stride, keys.size(), a.depth, tile_of(keys), s.score_stride,
                   a.scale);
    });
    pack_rows(shared.row(t.value, 0), t.value.row_stride, a.keys, a.value_depth, values, s.value_stride);
    std::vector<RoundedRight> rounded_keys, rounded_values;
    float* room = buffers[4];
    Range{0, a.keys}.for_each_block(s.keys, [&](Range keys) {
      rounded_keys.emplace_back(a.in_integers, tile_of(keys), s.score_stride, a.depth, round_up(keys.size(), kLanes),
                                room);
      rounded_values.emplace_back(a.in_integers, values + keys.begin * s.value_stride, s.value_stride, keys.size(),
                                  a.value_depth, room + s.across_room);
      room += s.across_room + s.down_room;
    });
    // Dealt out in turn, since a causal mask makes the later tiles longer.
    for (Index tile = task % parts; tile < tiles; tile += parts) {
      const Range queries = Range{0, a.queries}.block(tile * rows, rows);
      float largest[kQueries], totals[kQueries] = {};
      std::fill_n(largest, kQueries, -kInfinity);
      h.visible({0, a.keys}, queries).for_each_block(s.keys, [&](Range keys) {
        multiply({queries.size(), round_up(keys.size(), kLanes), a.depth, h.row(t.query, queries.begin),
                  t.query.row_stride, 1, tile_of(keys), s.score_stride, scores, s.score_stride},
                 rounded_keys[keys.begin / s.keys]);
        for (Index i = 0; i < queries.size(); ++i) {
          float *row = scores + i * s.score_stride, *sum = sums + i * s.value_stride;
          h.finish_scores(queries.begin + i, keys, row);
          const float rescale = weigh(h, queries.begin + i, keys, row, largest[i], totals[i]);
          if (keys.begin > 0) scale_row(sum, rescale, sum, a.value_depth);
        }
        multiply({queries.size(), a.value_depth, keys.size(), scores, s.score_stride, 1,
                  values + keys.begin * s.value_stride, s.value_stride, sums, s.value_stride, keys.begin > 0},
                 rounded_values[keys.begin / s.keys]);
      });
      for (Index i = 0; i < queries.size(); ++i) {
        const float inverse = totals[i] == 0 && a.empty_rows_are_zero ? 0 : 1 / totals[i];
        scale_row(sums + i * s.value_stride, inverse, h.row(t.output, queries.begin + i), a.value_depth);
        h.statistics(queries.begin + i)[0] = shift_for(largest[i]);
        h.statistics(queries.begin + i)[1] = inverse;
      }
    }
  });
}

// A task owns some tiles of one head's keys, and passes all the queries by each.
void attention_backward(const Attention& a, const AttentionTensors& t, const AttentionGradients& g) {
  const Sizes s(a);
  const Index heads = a.batch * a.key_heads, group = a.heads / a.key_heads, rows = even_block(a.queries, kQueries, 6);
  const Index parts = std::min(s.key_tiles, ceil_div(heads < 2 * thread_count() ? thread_count() : 1, heads));
  const Parts query_gradients(g.query.data, a.batch * a.heads * a.queries * a.depth, parts);
  run_tasks(heads * parts, [&](Index task) {
    const Index sample = task / parts / a.key_heads, part = task % parts;
    const Head shared{a, t, sample, task / parts % a.key_heads};
    Rows<float> of_queries = g.query;
    of_queries.data = query_gradients[part];
    const auto [keys_across, values_across, keys_down, of_keys, of_values, scores, slopes, queries_down, upstream,
                room] =
        scratch(a.depth * s.score_stride, a.value_depth * s.score_stride, s.keys * s.depth_stride,
                s.keys * s.depth_stride, s.keys * s.value_stride, rows * s.score_stride, rows * s.score_stride,
                rows * s.depth_stride, rows * s.value_stride, 2 * s.across_room + s.down_room);
    for (Index tile = part; tile < s.key_tiles; tile += parts) {
      const Range all_keys = Range{0, a.keys}.block(tile * s.keys, s.keys);
      const Index count = all_keys.size();
      const float *key = shared.row(t.key, all_keys.begin), *value = shared.row(t.value, all_keys.begin);
      pack_columns(key, t.key.row_stride, count, a.depth, keys_across, s.score_stride, a.scale);
      pack_columns(value, t.value.row_stride, count, a.value_depth, values_across, s.score_stride);
      pack_rows(key, t.key.row_stride, count, a.depth, keys_down, s.depth_stride, a.scale);
      // The two products that sum over a tile's few queries are too shallow to gain from integers.
      const Index padded = round_up(count, kLanes);
      const RoundedRight rounded_keys(a.in_integers, keys_across, s.score_stride, a.depth, padded, room);
      const RoundedRight rounded_values(a.in_integers, values_across, s.score_stride, a.value_depth, padded,
                                        room + s.across_room);
      const RoundedRight rounded_down(a.in_integers, keys_down, s.depth_stride, count, a.depth,
                                      room + 2 * s.across_room);
      zero_padded(of_keys, count * s.depth_stride);
      zero_padded(of_values, count * s.value_stride);
      for (Index member = 0; member < group; ++member) {
        const Head h{a, t, sample, shared.head * group + member};
        for (Index start = 0; start < a.queries; start += rows) {
          const Range queries = Range{0, a.queries}.block(start, rows), keys = h.visible(all_keys, queries);
          const Index height = queries.size(), width = round_up(keys.size(), kLanes);
          if (keys.size() > 0) {
            pack_rows(h.row(t.query, start), t.query.row_stride, height, a.depth, queries_down, s.depth_stride);
            pack_rows(h.row(g.output, start), g.output.row_stride, height, a.value_depth, upstream, s.value_stride);
            multiply({height, width, a.depth, queries_down, s.depth_stride, 1, keys_across, s.score_stride, scores,
                      s.score_stride},
                     rounded_keys);
            multiply({height, width, a.value_depth, upstream, s.value_stride, 1, values_across, s.score_stride, slopes,
                      s.score_stride},
                     rounded_values);
            for (Index i = 0; i < height; ++i) {
              float *row = scores + i * s.score_stride, *slope = slopes + i * s.score_stride;
              h.finish_scores(start + i, keys, row);
              const float mean = dot(upstream + i * s.value_stride, h.row(t.output, start + i), a.value_depth);
              differentiate(h, start + i, keys, mean, row, slope);
              if (g.bias.data) scale_row(slope, 1, h.row(g.bias, start + i) + keys.begin, keys.size());
            }
            multiply({keys.size(), a.value_depth, height, scores, 1, s.score_stride, upstream, s.value_stride,
                      of_values, s.value_stride, true});
            multiply({keys.size(), a.depth, height, slopes, 1, s.score_stride, queries_down, s.depth_stride, of_keys,
                      s.depth_stride, true});
          } else if (tile > part) {
            continue;
          }
          // With no keys, this writes the zeros that later tiles add to.
          multiply({height, a.depth, keys.size(), slopes, s.score_stride, 1, keys_down, s.depth_stride,
                    h.row(of_queries, start), of_queries.row_stride, tile > part},
                   rounded_down);
        }
      }
      for (Index i = 0; i < count; ++i) {
        scale_row(of_keys + i * s.depth_stride, a.scale, shared.row(g.key, all_keys.begin + i), a.depth);
        scale_row(of_values + i * s.value_stride, 1, shared.row(g.value, all_keys.begin + i), a.value_depth);
      }
    }
  });
  query_gradients.add_up();
}

}  // namespace fulltilt::FULLTILT_ISA
