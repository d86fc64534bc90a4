// Reads and adds at places that an array of indices gives.
#include "kernels/copying.h"
#include "kernels/operators.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kAhead = 8;  // picks, whose rows are fetched early

// The place that an index means, or -1.
FULLTILT_INLINE Index place_of(const Indexing& x, Index index) {
  const Index place = index < 0 ? index + x.along.length : index;
  const bool is_inside = static_cast<std::uint64_t>(place) < static_cast<std::uint64_t>(x.along.length);
  return (is_inside & (index != x.ignored)) ? place : -1;
}

bool picks_rows(const Indexing& x) { return x.inner_stride == 0 && x.along.inner > 1; }
bool exceeds_cache(const Along& along) { return along.length * along.inner > 1 << 17; }

FULLTILT_INLINE void prefetch_row(const float* row, Index size) {
  for (Index at = 0; at < std::min<Index>(size, 128); at += 16) prefetch(row + at);
}

// Within one of the outer places.
FULLTILT_INLINE void gather_picks(const Indexing x, const Index* indices, Range picks, const float* source, float* to) {
  const Index inner = x.along.inner;
  if (inner == 1) {
    for (Index pick = picks.begin; pick < picks.end; ++pick) {
      const Index place = place_of(x, indices[pick * x.pick_stride]);
      to[pick] = place < 0 ? 0 : source[place];
    }
  } else if (picks_rows(x)) {
    const Index fetch_until = exceeds_cache(x.along) ? picks.end - kAhead : 0;
    for (Index pick = picks.begin; pick < picks.end; ++pick) {
      if (pick < fetch_until) {
        prefetch_row(source + std::max<Index>(place_of(x, indices[(pick + kAhead) * x.pick_stride]), 0) * inner, inner);
      }
      const Index place = place_of(x, indices[pick * x.pick_stride]);
      place < 0 ? fill_row(Vec{}, to + pick * inner, inner)
                : copy_row(source + place * inner, to + pick * inner, inner);
    }
  } else {
    for (Index pick = picks.begin; pick < picks.end; ++pick) {
      for (Index i = 0; i < inner; ++i) {
        const Index place = place_of(x, indices[pick * x.pick_stride + i * x.inner_stride]);
        to[pick * inner + i] = place < 0 ? 0 : source[place * inner + i];
      }
    }
  }
}

FULLTILT_INLINE void start_sum(const float* base, float* sum, Index at, Index size) {
  if (size == 0 || base == sum) return;
  base ? copy_row(base + at, sum + at, size) : fill_row(Vec{}, sum + at, size);
}

// Adds the rows that land in `places`. They are first listed without a branch, which could not be predicted.
void scatter_rows(const Indexing x, const Index* indices, Range places, const float* picked, float* sum) {
  constexpr Index kListed = 256;
  const Index inner = x.along.inner;
  const bool fetches = exceeds_cache(x.along) || places.size() < x.along.length;
  Index sources[kListed], targets[kListed];
  Range{0, x.picks}.for_each_block(kListed, [&](Range picks) {
    Index count = 0;
    for (Index pick = picks.begin; pick < picks.end; ++pick) {
      const Index place = place_of(x, indices[pick * x.pick_stride]);
      sources[count] = pick * inner, targets[count] = place * inner;
      count += (place >= places.begin) & (place < places.end);
    }
    for (Index n = 0; n < count; ++n) {
      if (fetches && n + kAhead < count) {
        prefetch_row(picked + sources[n + kAhead], inner), prefetch_row(sum + targets[n + kAhead], inner);
      }
      const float* const from = picked + sources[n];
      float* const to = sum + targets[n];
      for_each_vector(inner, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        store(to + at, load(to + at, lanes) + load(from + at, lanes), lanes);
      });
    }
  });
}

FULLTILT_INLINE void scatter_floats(const Indexing x, const Index* indices, Range columns, const float* picked,
                                    float* sum) {
  const Index inner = x.along.inner;
  if (inner == 1) {
    for (Index pick = 0; pick < x.picks; ++pick) {
      if (const Index place = place_of(x, indices[pick * x.pick_stride]); place >= 0) sum[place] += picked[pick];
    }
    return;
  }
  for (Index pick = 0; pick < x.picks; ++pick) {
    for (Index i = columns.begin; i < columns.end; ++i) {
      const Index place = place_of(x, indices[pick * x.pick_stride + i * x.inner_stride]);
      if (place >= 0) sum[place * inner + i] += picked[pick * inner + i];
    }
  }
}

}  // namespace

void gather(const Indexing& indexing, const float* source, float* picked) {
  if (indexing.along.inner == 0) return;
  parallel_rows(indexing.along.outer * indexing.picks, indexing.along.inner, [&](Range share) {
    const Indexing x = indexing;
    for (Index outer = share.begin ? share.begin / x.picks : 0; outer * x.picks < share.end; ++outer) {
      const Range picks{std::max<Index>(share.begin - outer * x.picks, 0),
                        std::min(share.end - outer * x.picks, x.picks)};
      gather_picks(x, x.indices + outer * x.outer_stride, picks, source + outer * x.along.length * x.along.inner,
                   picked + outer * x.picks * x.along.inner);
    }
  });
}

// Each sum belongs to one task, which adds to it in the order of the picks. So no thread count changes the bits.
void scatter_add(const Indexing& indexing, const float* base, const float* picked, float* sum) {
  const Index outer = indexing.along.outer, length = indexing.along.length, inner = indexing.along.inner;
  const Index plane = length * inner;
  if (outer * plane == 0) return;
  const bool by_rows = picks_rows(indexing) && inner >= 4;
  const Index tasks = tasks_for_pass(outer * (indexing.picks + length) * inner), groups = std::min(tasks, outer);
  // Tasks that share a plane take some of its rows, for which each reads all the indices, or else some of its columns.
  const Index most_pieces = by_rows ? std::min(length, inner / 2) : ceil_div(inner, 16);
  const Index pieces = groups >= thread_count() ? 1 : std::min(std::min(tasks, thread_count()) / groups, most_pieces);
  run_tasks(groups * pieces, [&](Index task) {
    const Indexing x = indexing;
    const Index group = pieces == 1 ? task : task / pieces;
    const Range outers = share_of(outer, group, groups);
    const Range own = share_of(by_rows ? length : inner, task - group * pieces, pieces);
    // Small planes start together.
    const bool starts_all = pieces == 1 && plane <= 1024;
    if (starts_all) start_sum(base, sum, outers.begin * plane, outers.size() * plane);
    for (Index o = outers.begin; o < outers.end; ++o) {
      const Index* const indices = x.indices + o * x.outer_stride;
      if (by_rows) {
        if (!starts_all) start_sum(base, sum, o * plane + own.begin * inner, own.size() * inner);
        scatter_rows(x, indices, own, picked + o * x.picks * inner, sum + o * plane);
        continue;
      }
      if (pieces > 1) {
        for (Index row = 0; row < length; ++row) start_sum(base, sum, o * plane + row * inner + own.begin, own.size());
      } else if (!starts_all) {
        start_sum(base, sum, o * plane, plane);
      }
      scatter_floats(x, indices, own, picked + o * x.picks * inner, sum + o * plane);
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
