// The largest or smallest value along a dimension, and its place. Values are multiplied by a sign that makes the wanted
// one the largest.
#include "kernels/operators.h"
#include "kernels/transpose.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// A search in each lane.
struct Leaders {
  Vec values = splat(-INFINITY);
  Ints places{};

  FULLTILT_INLINE void meet(Vec rivals, Index place) {
    const Vec stronger = rivals <= values ? values : rivals;
    const Ints moved = rivals <= values ? places : Ints{} + static_cast<std::int32_t>(place);
    places = values == values ? moved : places;
    values = values == values ? stronger : values;
  }

  FULLTILT_INLINE void write(float sign, Index at, int lanes, float* to_values, Index* to_places) const {
    store(to_values + at, sign * values, lanes);
    std::int32_t found[kLanes];
    std::memcpy(found, &places, sizeof found);
    for (int lane = 0; to_places && lane < lanes; ++lane) to_places[at + lane] = found[lane];
  }
};

struct Leader {
  float value;
  Index place;

  bool loses_to(float rival) const { return value == value && !(rival <= value); }
};

FULLTILT_INLINE Vec larger_or_nan(Vec a, Vec b) { return b != b ? b : maximum(a, b); }

// Of a run of at least one vector.
FULLTILT_INLINE float largest_of(const float* from, Index size, float sign) {
  Vec most[4];
  FULLTILT_UNROLL
  for (Vec& chain : most) chain = sign * load(from + size - kLanes);
  Index at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    FULLTILT_UNROLL
    for (int v = 0; v < 4; ++v) most[v] = larger_or_nan(most[v], sign * load(from + at + v * kLanes));
  }
  for (; at + kLanes < size; at += kLanes) most[0] = larger_or_nan(most[0], sign * load(from + at));
  return reduce_lanes(larger_or_nan(larger_or_nan(most[0], most[1]), larger_or_nan(most[2], most[3])), larger_or_nan);
}

// Finds the best run by its value alone, and only then looks for the place in it.
Leader search_row(const float* row, Range range, float sign, bool wants_place) {
  constexpr Index kRun = 64 * kLanes;
  Leader best{-INFINITY, range.begin};
  for (Index start = range.begin; start < range.end; start += kRun) {
    const Index first = std::min(start, range.end - kLanes);
    const float value = largest_of(row + first, std::min(kRun, range.end - first), sign);
    if (best.loses_to(value)) best = {value, first};
  }
  if (!wants_place) return best;
  const float* const run = row + best.place;
  const Vec lanes = __builtin_convertvector(lane_numbers(), Vec), wanted = splat(sign * best.value);
  Vec first = splat(kRun);
  for (Index end = std::min(kRun, range.end - best.place); end > 0; end -= kLanes) {
    const Index at = std::max<Index>(end - kLanes, 0);
    const Vec values = load(run + at), places = lanes + static_cast<float>(at);
    first = values == wanted ? places : first;
    first = values != values ? places : first;
  }
  return {best.value, best.place + static_cast<Index>(reduce_lanes(first, minimum))};
}

void search_long_rows(const Along& along, float sign, const float* source, float* values, Index* places) {
  const auto write = [=](Index row, Leader best) {
    values[row] = sign * best.value;
    if (places) places[row] = best.place;
  };
  const Index length = along.length, parts = tasks_for_pass(length / 2);
  if (parts <= along.outer) {
    return parallel_rows(along.outer, length, [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        write(row, search_row(source + row * length, {0, length}, sign, places));
      }
    });
  }
  std::vector<Leader> leaders(along.outer * parts);
  run_tasks(along.outer * parts, [&](Index task) {
    leaders[task] = search_row(source + task / parts * length, share_of(length, task % parts, parts), sign, places);
  });
  for (Index row = 0; row < along.outer; ++row) {
    Leader best = leaders[row * parts];
    for (const Leader& rival : std::span(leaders).subspan(row * parts, parts)) {
      if (best.loses_to(rival.value)) best = rival;
    }
    write(row, best);
  }
}

}  // namespace

void extreme(const Along& along, bool largest, const float* source, float* values, Index* places) {
  const float sign = largest ? 1 : -1;
  const Index outer = along.outer, length = along.length, inner = along.inner;
  const bool gives_rows_lanes = length <= kLanes || (length <= 6 * kLanes && outer >= kLanes / 2);
  if (inner == 1 && !gives_rows_lanes) return search_long_rows(along, sign, source, values, places);
  if (inner == 1) {
    return parallel_rows(outer, length, [=](Range rows) {
      for_each_vector(rows.size(), [&](Index offset, int lanes) FULLTILT_INLINE_LAMBDA {
        const Index row = rows.begin + offset;
        Leaders leaders;
        read_columns(source + row * length, length, lanes, length,
                     [&](Index place, Vec column) FULLTILT_INLINE_LAMBDA { leaders.meet(sign * column, place); });
        leaders.write(sign, row, lanes, values, places);
      });
    });
  }
  // Many vectors side by side, so that memory is read in long runs.
  constexpr Index kVectors = 16, kWidth = kVectors * kLanes;
  const Index across = ceil_div(inner, kWidth);
  parallel_rows(outer * across, length * std::min(inner, kWidth), [=](Range pieces) {
    Index sample = pieces.begin ? pieces.begin / across : 0, first = (pieces.begin - sample * across) * kWidth;
    Leaders leaders[kVectors];
    for (Index left = pieces.size(); left > 0; --left) {
      const Index width = std::min(kWidth, inner - first);
      const float* from = source + sample * length * inner + first;
      for (Index place = 0; place < length; ++place, from += inner) {
        for_each_vector(width, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
          leaders[at / kLanes].meet(sign * load(from + at, lanes), place);
        });
      }
      for_each_vector(width, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        std::exchange(leaders[at / kLanes], {}).write(sign, sample * inner + first + at, lanes, values, places);
      });
      if ((first += kWidth) >= inner) first = 0, ++sample;
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
