// The recurrence of an RNN, GRU or LSTM layer. Samples and directions are independent, so each task takes a few samples
// through all the steps, and no step waits for another thread. The products with the input are made outside, at once.
#include <vector>

#include "kernels/activation.h"
#include "kernels/integer_matmul.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

Index count_gates(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// The recurrent weights as every step reads them: in integers if they can be, or else in panels that lie in one piece.
class PackedWeights {
 public:
  static Index floats(const Recurrence& r, Index depth, Index columns) {
    return depth * round_up(columns, kPanel) + RoundedRight::room(r.in_integers, depth, columns);
  }

  PackedWeights(const Recurrence& r, const float* weights, bool transposed, Index depth, Index columns, float* room)
      : data_(room), depth_(depth), columns_(columns), stride_(round_up(columns, kPanel)) {
    const auto pack = [&](Range some, float* to, Index stride) {
      transposed ? pack_columns(weights + some.begin * depth, depth, some.size(), depth, to, stride)
                 : pack_rows(weights + some.begin, columns, depth, some.size(), to, stride);
    };
    if (r.in_integers) {
      pack({0, columns}, data_, stride_);
      rounded_ = {true, data_, stride_, depth, columns, data_ + depth * stride_};
    }
    if (rounded_.panels) return;
    Range{0, columns}.for_each_block(kPanel, [&](Range panel) { pack(panel, data_ + panel.begin * depth, kPanel); });
  }

  void apply(Index rows, const float* left, Index left_stride, float* out, Index out_stride, bool accumulate,
             const float* bias = nullptr) const {
    if (rounded_.panels) {
      return multiply({rows, columns_, depth_, left, left_stride, 1, data_, stride_, out, out_stride, accumulate, bias},
                      rounded_);
    }
    Range{0, columns_}.for_each_block(kPanel, [&](Range panel) {
      multiply({rows, panel.size(), depth_, left, left_stride, 1, data_ + panel.begin * depth_, kPanel,
                out + panel.begin, out_stride, accumulate, bias ? bias + panel.begin : nullptr});
    });
  }

 private:
  float* data_;
  Index depth_, columns_, stride_;
  RoundedRight rounded_;
};

// Calls visit(direction, samples) in parallel. The first samples are the longest, so the cuts go by their rows.
template <class Visit>
void for_each_share(const Recurrence& r, const Visit& visit) {
  constexpr Index kFewestSamples = 4;  // with fewer, the time goes into reading the weights
  const Index batch = r.batch_sizes[0];
  const Index parts = std::clamp<Index>(batch / kFewestSamples, 1, ceil_div(thread_count(), r.directions));
  std::vector<Index> rows_before(batch + 1);
  for (Index sample = 0; sample < batch; ++sample) {
    const auto end = std::ranges::partition_point(r.batch_sizes, [=](Index size) { return size > sample; });
    rows_before[sample + 1] = rows_before[sample] + (end - r.batch_sizes.begin());
  }
  const auto cut = [&](Index part) {
    return std::ranges::lower_bound(rows_before, rows_before.back() * part / parts) - rows_before.begin();
  };
  run_tasks(r.directions * parts, [&](Index task) {
    const Range samples{cut(task / r.directions), cut(task / r.directions + 1)};
    if (samples.size() > 0) visit(task % r.directions, samples);
  });
}

// Calls visit(row of the first sample, how many of `samples` are running) for each step, forwards or backwards in time.
template <class Visit>
void for_each_step(const Recurrence& r, Range samples, bool backwards, const Visit& visit) {
  Index row = 0;
  if (backwards) {
    for (const Index size : r.batch_sizes) row += size;
  }
  for (std::size_t i = 0; i < r.batch_sizes.size(); ++i) {
    const Index size = r.batch_sizes[backwards ? r.batch_sizes.size() - 1 - i : i];
    if (backwards) row -= size;
    if (size > samples.begin) visit(row + samples.begin, std::min(size, samples.end) - samples.begin);
    if (!backwards) row += size;
  }
}

void copy_rows(const float* from, Index from_stride, Index rows, Index columns, float* to, Index to_stride) {
  for (; rows > 0; --rows, from += from_stride, to += to_stride) {
    for_each_vector(columns, [=](Index at, int lanes) { store(to + at, load(from + at, lanes), lanes); });
  }
}

// One sample's step. `gates` comes with the input's part and leaves activated; `recurrent` is the hidden state's part.
void advance(Cell cell, Index size, float* gates, const float* recurrent, float* kept, float* hidden, float* memory) {
  for (Index at = 0; at < size; at += kLanes) {
    const int lanes = static_cast<int>(std::min<Index>(kLanes, size - at));
    const auto of_input = [&](int gate) FULLTILT_INLINE_LAMBDA { return load(gates + gate * size + at, lanes); };
    const auto of_hidden = [&](int gate) FULLTILT_INLINE_LAMBDA { return load(recurrent + gate * size + at, lanes); };
    const auto keep = [&](int gate, Vec value) FULLTILT_INLINE_LAMBDA {
      store(gates + gate * size + at, value, lanes);
      return value;
    };
    const Vec first = of_input(0) + of_hidden(0);
    Vec result;
    if (cell == Cell::lstm) {
      const Vec admit = keep(0, sigmoid(first)), forget = keep(1, sigmoid(of_input(1) + of_hidden(1)));
      const Vec news = keep(2, tanh(of_input(2) + of_hidden(2))), emit = keep(3, sigmoid(of_input(3) + of_hidden(3)));
      const Vec before = load(memory + at, lanes), after = forget * before + admit * news;
      store(kept + at, before, lanes);
      store(memory + at, after, lanes);
      result = emit * tanh(after);
    } else if (cell == Cell::gru) {
      const Vec reset = keep(0, sigmoid(first)), update = keep(1, sigmoid(of_input(1) + of_hidden(1)));
      const Vec news = keep(2, tanh(of_input(2) + reset * of_hidden(2)));
      store(kept + at, of_hidden(2), lanes);
      result = news + update * (load(hidden + at, lanes) - news);
    } else {
      result = keep(0, cell == Cell::tanh ? tanh(first) : first < 0 ? Vec{} : first);
    }
    store(hidden + at, result, lanes);
  }
}

struct StepGradients {
  const float* output;
  float *gates, *recurrent, *hidden, *memory;
};

// The reverse. `g.hidden` leaves with only the part that does not pass through the weights.
void retreat(Cell cell, Index size, const float* gates, const float* kept, const float* previous, StepGradients g) {
  for (Index at = 0; at < size; at += kLanes) {
    const int lanes = static_cast<int>(std::min<Index>(kLanes, size - at));
    const auto gate = [&](int index) FULLTILT_INLINE_LAMBDA { return load(gates + index * size + at, lanes); };
    const auto put = [&](float* row, int index, Vec value)
                         FULLTILT_INLINE_LAMBDA { store(row + index * size + at, value, lanes); };
    const Vec upstream = load(g.output + at, lanes) + load(g.hidden + at, lanes), first = gate(0);
    Vec direct{};
    if (cell == Cell::lstm) {
      const Vec forget = gate(1), news = gate(2), emit = gate(3), before = load(kept + at, lanes);
      const Vec squashed = tanh(forget * before + first * news);
      const Vec of_memory = load(g.memory + at, lanes) + upstream * emit * (1.f - squashed * squashed);
      put(g.gates, 0, of_memory * news * first * (1.f - first));
      put(g.gates, 1, of_memory * before * forget * (1.f - forget));
      put(g.gates, 2, of_memory * first * (1.f - news * news));
      put(g.gates, 3, upstream * squashed * emit * (1.f - emit));
      put(g.memory, 0, of_memory * forget);
    } else if (cell == Cell::gru) {
      const Vec update = gate(1), news = gate(2), of_news = upstream * (1.f - update) * (1.f - news * news);
      for (float* row : {g.gates, g.recurrent}) {
        put(row, 0, of_news * load(kept + at, lanes) * first * (1.f - first));
        put(row, 1, upstream * (load(previous + at, lanes) - news) * update * (1.f - update));
      }
      put(g.gates, 2, of_news);
      put(g.recurrent, 2, of_news * first);
      direct = upstream * update;
    } else {
      put(g.gates, 0, cell == Cell::tanh ? upstream * (1.f - first * first) : first <= 0 ? Vec{} : upstream);
    }
    put(g.hidden, 0, direct);
  }
}

}  // namespace

void recurrence_forward(const Recurrence& r, std::span<const RecurrenceTensors> directions, float* output) {
  const Index size = r.hidden_size, width = count_gates(r.cell) * size, stride = padded_stride(width);
  for_each_share(r, [&](Index direction, Range samples) {
    const RecurrenceTensors& t = directions[direction];
    const auto buffers = scratch(PackedWeights::floats(r, size, width), samples.size() * stride);
    const PackedWeights weights(r, t.weight, true, size, width, buffers[0]);
    float *const hidden = t.hidden + samples.begin * size, *const recurrent = buffers[1];
    for_each_step(r, samples, direction == 1, [&](Index row, Index count) {
      if (t.previous) copy_rows(hidden, size, count, size, t.previous + row * size, size);
      weights.apply(count, hidden, size, recurrent, stride, false, t.bias);
      for (Index i = 0; i < count; ++i) {
        advance(r.cell, size, t.gates + (row + i) * width, recurrent + i * stride, t.kept + (row + i) * size,
                hidden + i * size, t.memory + (samples.begin + i) * size);
      }
      copy_rows(hidden, size, count, size, output + (row * r.directions + direction) * size, r.directions * size);
    });
  });
}

void recurrence_backward(const Recurrence& r, std::span<const RecurrenceTensors> directions,
                         std::span<const RecurrenceGradients> gradients, const float* upstream) {
  const Index size = r.hidden_size, width = count_gates(r.cell) * size;
  for_each_share(r, [&](Index direction, Range samples) {
    const RecurrenceTensors& t = directions[direction];
    const RecurrenceGradients& g = gradients[direction];
    const PackedWeights weights(r, t.weight, false, width, size, scratch(PackedWeights::floats(r, width, size))[0]);
    for_each_step(r, samples, direction == 0, [&](Index first_row, Index count) {
      for (Index i = 0; i < count; ++i) {
        const Index row = first_row + i, state = (samples.begin + i) * size;
        retreat(r.cell, size, t.gates + row * width, t.kept + row * size, t.previous + row * size,
                {upstream + (row * r.directions + direction) * size, g.gates + row * width, g.recurrent + row * width,
                 g.hidden + state, g.memory + state});
      }
      weights.apply(count, g.recurrent + first_row * width, width, g.hidden + samples.begin * size, size, true);
    });
  });
}

}  // namespace fulltilt::FULLTILT_ISA
