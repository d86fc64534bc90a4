// The recurrence of an RNN, GRU or LSTM layer. The products with the input are made outside, at once.
//
// Samples and directions are independent, so a task takes a few samples through all the steps, and no step waits for
// another thread. Where that leaves threads idle or the weights outside the cache, tasks share each step's units too.
#include <vector>

#include "kernels/cells.h"
#include "kernels/multipliers.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "runtime/arena.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// A matrix for each block of units, as every step reads it: in panels that lie in one piece, unless its multiplier has
// a form of its own.
class PackedWeights {
 public:
  // pack(block, Range of columns, to, row stride) writes whole vectors. `columns_of(block)` is at most `widest`.
  template <class Columns, class Pack>
  PackedWeights(Multiplier multiplier, Index blocks, Index depth, Index widest, Columns columns_of, const Pack& pack)
      : depth_(depth), stride_(multiplier == Multiplier::floats ? kPanel : round_up(widest, kPanel)), blocks_(blocks) {
    const Index panels = ceil_div(widest, kPanel), floats = depth * panels * kPanel;
    const Index room = round_up(floats + PreparedRight::room(multiplier, depth, widest), 16);
    memory_ = allocate_floats(blocks * room);
    parallel_rows(blocks * panels, depth * kPanel, [&](Range some) {
      for (Index at = some.begin; at < some.end; ++at) {
        const Range panel = Range{0, columns_of(at / panels)}.block(at % panels * kPanel, kPanel);
        const Index start = panel.begin * (stride_ == kPanel ? depth : 1);
        if (panel.size() > 0) pack(at / panels, panel, &memory_[at / panels * room + start], stride_);
      }
    });
    parallel_rows(blocks, multiplier == Multiplier::integers ? floats : 1, [&](Range some) {
      for (Index block = some.begin; block < some.end; ++block) {
        float* const data = &memory_[block * room];
        blocks_[block] = {data, columns_of(block),
                          prepare(multiplier, data, stride_, depth, columns_of(block), data + floats)};
      }
    });
  }

  void apply(Index block, Index rows, const float* left, Index left_stride, float* out, Index out_stride,
             bool accumulate, Lookahead& lookahead) const {
    const Block& own = blocks_[block];
    lookahead.spread_over(rows * own.columns * depth_);
    Range{0, own.columns}.for_each_block(stride_, [&](Range panel) {
      multiply({rows, panel.size(), depth_, left, left_stride, 1, own.data + panel.begin * depth_, stride_,
                out + panel.begin, out_stride, accumulate, nullptr, true},
               own.right, lookahead);
    });
  }

 private:
  struct Block {
    const float* data;
    Index columns;
    PreparedRight right;
  };

  Index depth_, stride_;
  std::vector<Block> blocks_;
  Buffer memory_;
};

struct Share {
  Index direction, block;  // the latter counts through the blocks of units in all directions
  Range samples, units;
};

// One step of one direction.
struct Rows {
  Index first, count;

  Range running(Range samples) const { return {samples.begin, std::clamp(count, samples.begin, samples.end)}; }
};

class Division {
 public:
  explicit Division(const Recurrence& r) : r_(r), size_(r.hidden_size), gates_(count_gates(r.cell)) {
    const Index batch = r.batch_sizes[0], threads = thread_count();
    double least = INFINITY;
    Index parts = 1;
    for (Index wanted = 1; wanted <= (threads == 1 ? 1 : ceil_div(size_, kPanel)); wanted *= 2) {
      const Index width = std::min(round_up(ceil_div(size_, wanted), kPanel), size_);
      const Index columns = r.directions * ceil_div(size_, width);
      for (Index rounds = 1; rounds <= 4; ++rounds) {
        const Index own_parts = std::clamp<Index>(rounds * threads / columns, 1, batch);
        const double turns = ceil_div(columns * own_parts, threads), samples = ceil_div(batch, own_parts);
        const double meeting = width < size_ ? kCyclesToMeet + kCyclesPerExchange * samples * size_ * gates_ : 0;
        const double cycles =
            (turns + expected_lag()) * cycles_of_step(samples, width, ceil_div(columns, threads)) + meeting;
        if (cycles < least) least = cycles, parts = own_parts, units = width;
      }
    }
    blocks = ceil_div(size_, units);
    // The first samples are the longest, so the cuts go by their rows.
    std::vector<Index> rows_before(batch + 1);
    for (Index sample = 0; sample < batch; ++sample) {
      const auto end = std::ranges::partition_point(r.batch_sizes, [=](Index size) { return size > sample; });
      rows_before[sample + 1] = rows_before[sample] + (end - r.batch_sizes.begin());
    }
    const auto cut = [&](Index part) {
      return std::ranges::lower_bound(rows_before, rows_before.back() * part / parts) - rows_before.begin();
    };
    for (Index block = 0; block < r.directions * blocks; ++block) {
      for (Index part = 0; part < parts; ++part) {
        const Range samples{cut(part), cut(part + 1)};
        if (samples.size() > 0) shares_.push_back({block / blocks, block, samples, units_of(block)});
      }
    }
    for (Index row = 0; const Index count : r.batch_sizes) steps_.push_back({std::exchange(row, row + count), count});
  }

  Range units_of(Index block) const { return Range{0, size_}.block(block % blocks * units, units); }
  Index steps() const { return std::ssize(steps_); }
  // Of the step at which a direction is after so many turns. There are none before the first and after the last.
  Rows rows(Index direction, Index turn) const {
    return turn < 0 || turn >= steps() ? Rows{0, 0} : steps_[direction == 0 ? turn : steps() - 1 - turn];
  }

  // Calls visit(share, turn) for each of both. All units have finished a turn before any starts the next.
  template <class Visit>
  void run(Index turns, const Visit& visit) const {
    const Index together = blocks == 1 ? turns : 1;
    for (Index first = 0; first < turns; first += together) {
      run_tasks(std::ssize(shares_), [&](Index task) {
        for (Index turn = first; turn < first + together; ++turn) visit(shares_[task], turn);
      });
    }
  }

  Index units, blocks;  // of units, in one direction

 private:
  static constexpr double kCyclesToMeet = 4000, kCyclesPerExchange = 3, kCyclesPerGate = 12.0 / kLanes;

  // However few the samples, each step reads all its weights, and slowly if a thread's blocks exceed its cache.
  double cycles_of_step(double samples, Index width, Index own_blocks) const {
    const double weights = size_ * gates_ * width, reading = own_blocks * weights > r_.cached_floats ? 0.3 : 0.12;
    return weights * (samples * kMultiplyCost + reading) + kCyclesPerGate * samples * gates_ * width;
  }

  const Recurrence& r_;
  Index size_, gates_;
  std::vector<Share> shares_;
  std::vector<Rows> steps_;
};

void copy_units(const float* from, Range units, float* to) {
  for_each_vector(units.size(), [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    store(to + units.begin + at, load(from + units.begin + at, lanes), lanes);
  });
}

}  // namespace

void recurrence_forward(const Recurrence& r, std::span<const RecurrenceTensors> directions, float* output) {
  const Division division(r);
  const Index size = r.hidden_size, gates = count_gates(r.cell), batch = r.batch_sizes[0];
  const Index blocks = r.directions * division.blocks;
  // A block's columns are its units for each gate in turn, filled up to whole vectors.
  const Index gate_stride = round_up(division.units, kLanes), columns = gates * gate_stride;
  const auto pack = [&](Index block, Range some, float* to, Index stride) {
    const Range units = division.units_of(block);
    const float* const weight = directions[block / division.blocks].weight;
    for (Index column = some.begin; column < some.end; column += kLanes, to += kLanes) {
      const Range own = units.block(units.begin + column % gate_stride, kLanes);
      for (Index row = 0; own.size() == 0 && row < size; ++row) store(to + row * stride, Vec{});
      pack_columns(weight + (column / gate_stride * size + own.begin) * size, size, own.size(), size, to, stride);
    }
  };
  const PackedWeights weights(r.multiplier, blocks, size, columns, [=](Index) { return columns; }, pack);
  // A turn reads one copy of the hidden states and writes the other.
  const Index stride = padded_stride(columns), state_stride = round_up(size, 16), states = batch * state_stride;
  const Buffer products = allocate_floats(blocks * batch * stride), copies = allocate_floats(2 * r.directions * states);
  const auto state = [&](Index direction, Index turn, Index sample) {
    return &copies[(2 * direction + turn % 2) * states + sample * state_stride];
  };
  parallel_rows(r.directions * batch, 2 * size, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index direction = row / batch, sample = row % batch;
      const float* const first = directions[direction].hidden + sample * size;
      for (const Index turn : {0, 1}) copy_units(first, {0, size}, state(direction, turn, sample));
    }
  });
  division.run(division.steps(), [&](const Share& share, Index turn) {
    const RecurrenceTensors& t = directions[share.direction];
    const Rows rows = division.rows(share.direction, turn), next = division.rows(share.direction, turn + 1);
    const Range samples = rows.running(share.samples), units = share.units;
    if (samples.size() == 0) return;
    // What the gates will touch is fetched during the product.
    Lookahead lookahead;
    const Index first = rows.first + samples.begin, count = samples.size();
    lookahead.add(t.gates + first * gates * size + units.begin, count * gates, size, units.size());
    lookahead.add(output + (first * r.directions + share.direction) * size + units.begin, count, r.directions * size,
                  units.size());
    lookahead.add(t.kept + first * size + units.begin, count, size, units.size());
    if (t.previous) lookahead.add(t.previous + first * size + units.begin, count, size, units.size());
    float* product = &products[(share.block * batch + samples.begin) * stride];
    weights.apply(share.block, samples.size(), state(share.direction, turn, samples.begin), state_stride, product,
                  stride, false, lookahead);
    for (Index sample = samples.begin; sample < samples.end; ++sample, product += stride) {
      const Index row = rows.first + sample, at = units.begin;
      float *const before = state(share.direction, turn, sample), *const after =
                                                                      state(share.direction, turn + 1, sample);
      with_cell(r.cell, [&]<Cell Kind>() {
        advance<Kind>(size, units.size(),
                      {t.gates + row * gates * size + at, product, gate_stride, t.bias ? t.bias + at : nullptr,
                       before + at, after + at, t.kept + row * size + at, t.memory + sample * size + at});
      });
      if (t.previous) copy_units(before, units, t.previous + row * size);
      copy_units(after, units, output + (row * r.directions + share.direction) * size);
      if (sample >= next.count) copy_units(after, units, t.hidden + sample * size);
    }
  });
}

// A turn first takes the gradient of the step before it through the weights, so one more is needed at the end.
void recurrence_backward(const Recurrence& r, std::span<const RecurrenceTensors> directions,
                         std::span<const RecurrenceGradients> gradients, const float* upstream) {
  const Division division(r);
  const Index size = r.hidden_size, gates = count_gates(r.cell), width = gates * size;
  const auto pack = [&](Index block, Range some, float* to, Index stride) {
    const float* const weight = directions[block / division.blocks].weight + division.units_of(block).begin;
    pack_rows(weight + some.begin, size, width, some.size(), to, stride);
  };
  const auto columns_of = [&](Index block) { return division.units_of(block).size(); };
  const PackedWeights weights(r.multiplier, r.directions * division.blocks, width, division.units, columns_of, pack);
  division.run(division.steps() + 1, [&](const Share& share, Index turn) {
    const RecurrenceTensors& t = directions[share.direction];
    const RecurrenceGradients& g = gradients[share.direction];
    const auto rows_at = [&](Index turn) { return division.rows(1 - share.direction, turn); };
    const Rows before = rows_at(turn - 1), rows = rows_at(turn);
    const Range earlier = before.running(share.samples), samples = rows.running(share.samples), units = share.units;
    if (earlier.size() > 0) {
      Lookahead lookahead;
      const Index first = rows.first + samples.begin, count = samples.size();
      lookahead.add(t.gates + first * width + units.begin, count * gates, size, units.size());
      lookahead.add(upstream + (first * r.directions + share.direction) * size + units.begin, count,
                    r.directions * size, units.size());
      lookahead.add(t.kept + first * size + units.begin, count, size, units.size());
      if (g.gates != t.gates) lookahead.add(g.gates + first * width + units.begin, count * gates, size, units.size());
      weights.apply(share.block, earlier.size(), g.recurrent + (before.first + earlier.begin) * width, width,
                    g.hidden + earlier.begin * size + units.begin, size, true, lookahead);
    }
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      const Index row = rows.first + sample, at = units.begin, state = sample * size + at;
      with_cell(r.cell, [&]<Cell Kind>() {
        retreat<Kind>(size, units.size(), t.gates + row * width + at, t.kept + row * size + at,
                      t.previous + row * size + at,
                      {upstream + (row * r.directions + share.direction) * size + at, g.gates + row * width + at,
                       g.recurrent + row * width + at, g.hidden + state, g.memory + state});
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
