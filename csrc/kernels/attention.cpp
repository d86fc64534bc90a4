// Attention in tiles of scores that never leave the cache. The softmax is taken online, and the backward pass computes
// the scores and the dropout mask again, so nothing of size queries x keys is stored.
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/activation.h"
#include "kernels/multipliers.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "kernels/parts.h"
#include "kernels/random.h"
#include "runtime/scratch.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kQueries = 48, kKeys = 256;  // of a tile, at most
static_assert(kQueries % kLanes == 0);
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

  template <class Value>
  void fetch(const Rows<Value>& tensor, Range rows, Index floats, Lookahead& lookahead) const {
    lookahead.add(row(tensor, rows.begin), rows.size(), tensor.row_stride, floats);
  }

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
  ScoreDropout(const Head& h, const DropoutFactor& factor, Index query, Index first_key) : factor_(factor) {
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
FULLTILT_INLINE Vec shift_for(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

FULLTILT_INLINE Vec add(Vec a, Vec b) { return a + b; }

FULLTILT_INLINE void scale_row(const float* from, float factor, float* to, Index size) {
  for_each_vector(size, [=](Index at, int lanes) { store(to + at, factor * load(from + at, lanes), lanes); });
}

// Turns up to kLanes rows of scores into weights, relative to each row's largest score so far. Returns the factors for
// the earlier sums. Each pass takes all the rows, so that none waits for a reduction.
Vec weigh(const Head& h, Range queries, Range keys, float* scores, Index stride, Vec& largest, Vec& sum) {
  const Index width = round_up(keys.size(), kLanes), rows = queries.size();
  Vec partial[kLanes];
  std::fill(partial + rows, partial + kLanes, Vec{});
  for (Index i = 0; i < rows; ++i) {
    float* const row = scores + i * stride;
    h.finish_scores(queries.begin + i, keys, row);
    Vec most = splat(-kInfinity);
    for (Index at = 0; at < width; at += kLanes) most = maximum(most, load(row + at));
    partial[i] = most;
  }
  const Vec before = std::exchange(largest, maximum(largest, reduce_each(partial, maximum))),
            shifts = shift_for(largest);
  const bool drops = h.a.dropout > 0;
  const DropoutFactor factor(h.a.dropout);
  for (Index i = 0; i < rows; ++i) {
    float* const row = scores + i * stride;
    const float shift = shifts[i];
    Vec total{};
    const auto pass = [&](auto keep) FULLTILT_INLINE_LAMBDA {
      for (Index at = 0; at < width; at += kLanes) {
        const Vec weight = exp_of_negative(load(row + at) - shift);
        total += weight;
        store(row + at, keep(weight));
      }
    };
    if (drops) {
      ScoreDropout dropout(h, factor, queries.begin + i, keys.begin);
      pass([&](Vec weight) FULLTILT_INLINE_LAMBDA { return weight * dropout.next(); });
    } else {
      pass([](Vec weight) FULLTILT_INLINE_LAMBDA { return weight; });
    }
    partial[i] = total;
  }
  const Vec rescale = keys.begin == 0 ? Vec{} : exp_of_negative(before - shifts);
  sum = sum * rescale + reduce_each(partial, add);
  return rescale;
}

// Turns a row of scores into the weights that the values had, and `slopes` from the weights' gradient into the scores'.
void differentiate(const Head& h, const DropoutFactor& factor, Index query, Range keys, float mean_slope, float* scores,
                   float* slopes) {
  const float shift = h.statistics(query)[0], inverse = h.statistics(query)[1];
  const bool has_few_keys = h.a.keys <= kLanes;
  const auto pass = [&](auto keep) FULLTILT_INLINE_LAMBDA {
    for (Index at = 0; at < keys.size(); at += kLanes) {
      const Vec weight = exp_of_negative(load(scores + at) - shift) * inverse;
      const Vec kept = keep(weight), slope = kept * load(slopes + at);
      // One of a few keys may have all the weight. Its slope cancels exactly only against a mean of these very numbers.
      if (has_few_keys) mean_slope = sum_lanes(kept == 0 ? Vec{} : slope);
      store(scores + at, kept);
      store(slopes + at, slope - weight * mean_slope);
    }
  };
  if (h.a.dropout > 0) {
    ScoreDropout dropout(h, factor, query, keys.begin);
    pass([&](Vec weight) FULLTILT_INLINE_LAMBDA { return weight * dropout.next(); });
  } else {
    pass([](Vec weight) FULLTILT_INLINE_LAMBDA { return weight; });
  }
  // A weight of 0 gives a slope of 0, unless the row has a NaN, as one that is wholly masked does.
  if (!h.t.mask.data || (h.a.fill == -kInfinity && (h.a.empty_rows_are_zero || std::isfinite(mean_slope)))) return;
  const std::uint8_t* mask = h.row(h.t.mask, query) + keys.begin;
  for_each_vector(keys.size(), [&](Index at, int lanes) {
    store(slopes + at, h.is_masked(mask, at, lanes) ? Vec{} : load(slopes + at));
  });
}

// For up to kLanes queries, the product of the output with its gradient.
Vec mean_slopes(const Head& h, Range queries, const float* upstream, Index stride) {
  Vec partial[kLanes];
  std::fill(partial + queries.size(), partial + kLanes, Vec{});
  for (Index i = 0; i < queries.size(); ++i, upstream += stride) {
    const float* const output = h.row(h.t.output, queries.begin + i);
    Vec sum{};
    for_each_vector(h.a.value_depth,
                    [&](Index at, int lanes) { sum = fma(load(upstream + at), load(output + at, lanes), sum); });
    partial[i] = sum;
  }
  return reduce_each(partial, add);
}

// Calls visit(item, whether the same thread takes the next one) in parallel. Then it can fetch that one's operands.
template <class Visit>
void run_in_sequences(Index items, const Visit& visit) {
  const Index tasks = std::min(items, tasks_for_balance());
  run_tasks(tasks, [&](Index task) {
    const Range own = Range{0, items}.part(task, tasks);
    for (Index item = own.begin; item < own.end; ++item) visit(item, item + 1 < own.end);
  });
}

// A product into scratch memory.
Product cached(Product product) {
  product.out_is_cached = true;
  return product;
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
        across_room(PreparedRight::room(a.multiplier, std::max(a.depth, a.value_depth), keys)),
        down_room(PreparedRight::room(a.multiplier, keys, std::max(a.depth, a.value_depth))) {}
};

}  // namespace

void attention_forward(const Attention& a, const AttentionTensors& t) {
  const Sizes s(a);
  const Index heads = a.batch * a.heads, rows = even_block(a.queries, kQueries, 6), tiles = ceil_div(a.queries, rows);
  const Index parts = std::min(tiles, ceil_div(tasks_for_balance(), heads));
  const auto head_of = [&](Index task) { return Head{a, t, task / parts / a.heads, task / parts % a.heads}; };
  run_in_sequences(heads * parts, [&](Index task, bool continues) {
    const Head h = head_of(task), shared = h.for_keys(), next = head_of(task + continues),
               next_shared = next.for_keys();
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
    std::vector<PreparedRight> prepared_keys, prepared_values;
    float* room = buffers[4];
    Range{0, a.keys}.for_each_block(s.keys, [&](Range keys) {
      prepared_keys.push_back(
          prepare(a.multiplier, tile_of(keys), s.score_stride, a.depth, round_up(keys.size(), kLanes), room));
      prepared_values.push_back(prepare(a.multiplier, values + keys.begin * s.value_stride, s.value_stride, keys.size(),
                                        a.value_depth, room + s.across_room));
      room += s.across_room + s.down_room;
    });
    Lookahead lookahead;
    // Dealt out in turn, since a causal mask makes the later tiles longer.
    for (Index tile = task % parts; tile < tiles; tile += parts) {
      const Range queries = Range{0, a.queries}.block(tile * rows, rows), seen = h.visible({0, a.keys}, queries);
      lookahead.clear();
      h.fetch(t.output, queries, a.value_depth, lookahead);
      if (tile + parts < tiles) {
        h.fetch(t.query, Range{0, a.queries}.block((tile + parts) * rows, rows), a.depth, lookahead);
      } else if (continues) {
        next.fetch(t.query, {0, std::min(rows, a.queries)}, a.depth, lookahead);
      }
      if (continues &&
          s.key_tiles == 1) {  // more keys would crowd the cache, and their copy is a small part of the work
        const Range some = Range{0, a.keys}.part(tile, tiles);
        next_shared.fetch(t.key, some, a.depth, lookahead);
        next_shared.fetch(t.value, some, a.value_depth, lookahead);
      }
      lookahead.spread_over(queries.size() * seen.size() * (a.depth + a.value_depth));
      Vec largest[kQueries / kLanes], totals[kQueries / kLanes] = {};
      std::ranges::fill(largest, splat(-kInfinity));
      seen.for_each_block(s.keys, [&](Range keys) {
        multiply(cached({queries.size(), round_up(keys.size(), kLanes), a.depth, h.row(t.query, queries.begin),
                         t.query.row_stride, 1, tile_of(keys), s.score_stride, scores, s.score_stride}),
                 prepared_keys[keys.begin / s.keys], lookahead);
        Range{0, queries.size()}.for_each_block(kLanes, [&](Range some) {
          const Vec rescale = weigh(h, some.shifted(queries.begin), keys, scores + some.begin * s.score_stride,
                                    s.score_stride, largest[some.begin / kLanes], totals[some.begin / kLanes]);
          for (Index i = 0; keys.begin > 0 && i < some.size(); ++i) {
            float* const sum = sums + (some.begin + i) * s.value_stride;
            scale_row(sum, rescale[i], sum, a.value_depth);
          }
        });
        multiply(cached({queries.size(), a.value_depth, keys.size(), scores, s.score_stride, 1,
                         values + keys.begin * s.value_stride, s.value_stride, sums, s.value_stride, keys.begin > 0}),
                 prepared_values[keys.begin / s.keys], lookahead);
      });
      Range{0, queries.size()}.for_each_block(kLanes, [&](Range some) {
        const Vec total = totals[some.begin / kLanes], shifts = shift_for(largest[some.begin / kLanes]);
        const Vec inverses = a.empty_rows_are_zero ? (total == 0 ? Vec{} : 1 / total) : 1 / total;
        float *output = h.row(t.output, queries.begin + some.begin),
              *statistics = h.statistics(queries.begin + some.begin);
        for (Index i = 0; i < some.size(); ++i, output += t.output.row_stride) {
          scale_row(sums + (some.begin + i) * s.value_stride, inverses[i], output, a.value_depth);
          statistics[2 * i] = shifts[i], statistics[2 * i + 1] = inverses[i];
        }
      });
    }
  });
}

// A task owns some tiles of the queries that share one head's keys, and passes them by each tile of the keys.
void attention_backward(const Attention& a, const AttentionTensors& t, const AttentionGradients& g) {
  const Sizes s(a);
  const Index heads = a.batch * a.key_heads, group = a.heads / a.key_heads, rows = even_block(a.queries, kQueries, 6);
  const Index down = ceil_div(a.queries, rows), tiles = group * down;
  // Each part packs the keys again and sums into gradients of its own, so there are no more than the balance needs.
  const Index threads = thread_count(), wanted = threads <= 2 && heads % threads == 0 ? 1 : 4 * threads;
  const Index parts = std::min(tiles, ceil_div(wanted, heads));
  const Parts key_gradients(g.key.data, heads * a.keys * a.depth, parts);
  const Parts value_gradients(g.value.data, heads * a.keys * a.value_depth, parts);
  const DropoutFactor factor(a.dropout);
  const auto head_of = [&](Index task) { return Head{a, t, task / parts / a.key_heads, task / parts % a.key_heads}; };
  run_in_sequences(heads * parts, [&](Index task, bool continues) {
    const Head shared = head_of(task), next_shared = head_of(task + continues);
    const Index part = task % parts;
    Rows<float> key_gradient = g.key, value_gradient = g.value;
    key_gradient.data = key_gradients[part], value_gradient.data = value_gradients[part];
    const auto [keys_across, values_across, keys_down, of_keys, of_values, scores, slopes, queries_down, upstream,
                room] =
        scratch(a.depth * s.score_stride, a.value_depth * s.score_stride, s.keys * s.depth_stride,
                s.keys * s.depth_stride, s.keys * s.value_stride, rows * s.score_stride, rows * s.score_stride,
                rows * s.depth_stride, rows * s.value_stride, 2 * s.across_room + s.down_room);
    Lookahead lookahead;
    const auto member_of = [&](const Head& keys, Index tile) {
      return Head{a, t, keys.sample, keys.head * group + tile / down};
    };
    const auto queries_of = [&](Index tile) { return Range{0, a.queries}.block(tile % down * rows, rows); };
    const auto fetch_queries = [&](const Head& keys, Index tile) {
      const Head h = member_of(keys, tile);
      h.fetch(t.query, queries_of(tile), a.depth, lookahead);
      h.fetch(g.output, queries_of(tile), a.value_depth, lookahead);
      h.fetch(t.output, queries_of(tile), a.value_depth, lookahead);
    };
    for (Index first_key = 0; first_key < a.keys; first_key += s.keys) {
      const Range all_keys = Range{0, a.keys}.block(first_key, s.keys);
      const Index count = all_keys.size();
      const float *key = shared.row(t.key, all_keys.begin), *value = shared.row(t.value, all_keys.begin);
      pack_columns(key, t.key.row_stride, count, a.depth, keys_across, s.score_stride, a.scale);
      pack_columns(value, t.value.row_stride, count, a.value_depth, values_across, s.score_stride);
      pack_rows(key, t.key.row_stride, count, a.depth, keys_down, s.depth_stride, a.scale);
      // The two products that sum over a tile's few queries are too shallow to gain from integers.
      const PreparedRight unrounded{a.multiplier};
      const Index padded = round_up(count, kLanes);
      const PreparedRight prepared_keys = prepare(a.multiplier, keys_across, s.score_stride, a.depth, padded, room);
      const PreparedRight prepared_values =
          prepare(a.multiplier, values_across, s.score_stride, a.value_depth, padded, room + s.across_room);
      const PreparedRight prepared_down =
          prepare(a.multiplier, keys_down, s.depth_stride, count, a.depth, room + 2 * s.across_room);
      zero_padded(of_keys, count * s.depth_stride);
      zero_padded(of_values, count * s.value_stride);
      // Dealt out in turn, since a causal mask makes the later tiles longer.
      for (Index tile = part; tile < tiles; tile += parts) {
        const Head h = member_of(shared, tile);
        const Range queries = queries_of(tile), keys = h.visible(all_keys, queries);
        if (keys.size() == 0) continue;
        const Index start = queries.begin;
        const Index height = queries.size(), width = round_up(keys.size(), kLanes);
        lookahead.clear();
        h.fetch(g.query, queries, a.depth, lookahead);
        if (tile + parts < tiles) {
          fetch_queries(shared, tile + parts);
        } else if (continues && s.key_tiles == 1) {
          fetch_queries(next_shared, (task + 1) % parts);
        }
        if (tile >= tiles - down && s.key_tiles == 1) {
          const Range some = all_keys.part(tile % down, down);
          shared.fetch(key_gradient, some, a.depth, lookahead);
          shared.fetch(value_gradient, some, a.value_depth, lookahead);
          if (continues) next_shared.fetch(t.key, some, a.depth, lookahead);
          if (continues) next_shared.fetch(t.value, some, a.value_depth, lookahead);
        }
        lookahead.spread_over(height * keys.size() * (3 * a.depth + 2 * a.value_depth));
        pack_rows(h.row(t.query, start), t.query.row_stride, height, a.depth, queries_down, s.depth_stride);
        pack_rows(h.row(g.output, start), g.output.row_stride, height, a.value_depth, upstream, s.value_stride);
        multiply(cached({height, width, a.depth, queries_down, s.depth_stride, 1, keys_across, s.score_stride, scores,
                         s.score_stride}),
                 prepared_keys, lookahead);
        multiply(cached({height, width, a.value_depth, upstream, s.value_stride, 1, values_across, s.score_stride,
                         slopes, s.score_stride}),
                 prepared_values, lookahead);
        for (Index first = 0; first < height; first += kLanes) {
          const Range some = Range{0, height}.block(first, kLanes);
          const Vec means = mean_slopes(h, some.shifted(start), upstream + some.begin * s.value_stride, s.value_stride);
          for (Index i = some.begin; i < some.end; ++i) {
            float *row = scores + i * s.score_stride, *slope = slopes + i * s.score_stride;
            h.finish_scores(start + i, keys, row);
            differentiate(h, factor, start + i, keys, means[i - some.begin], row, slope);
            if (g.bias.data) scale_row(slope, 1, h.row(g.bias, start + i) + keys.begin, keys.size());
          }
        }
        multiply(cached({keys.size(), a.value_depth, height, scores, 1, s.score_stride, upstream, s.value_stride,
                         of_values, s.value_stride, true}),
                 unrounded, lookahead);
        multiply(cached({keys.size(), a.depth, height, slopes, 1, s.score_stride, queries_down, s.depth_stride, of_keys,
                         s.depth_stride, true}),
                 unrounded, lookahead);
        multiply(cached({height, a.depth, keys.size(), slopes, s.score_stride, 1, keys_down, s.depth_stride,
                         h.row(g.query, start), g.query.row_stride, first_key > 0}),
                 prepared_down, lookahead);
      }
      for (Index i = 0; i < count; ++i) {
        scale_row(of_keys + i * s.depth_stride, a.scale, shared.row(key_gradient, all_keys.begin + i), a.depth);
        scale_row(of_values + i * s.value_stride, 1, shared.row(value_gradient, all_keys.begin + i), a.value_depth);
      }
    }
  });
  key_gradients.add_up();
  value_gradients.add_up();
}

}  // namespace fulltilt::FULLTILT_ISA
