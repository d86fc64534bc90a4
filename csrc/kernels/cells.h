// What one step of an RNN, GRU or LSTM does beside its matrix products.
#pragma once

#include "kernels/activation.h"

namespace fulltilt::FULLTILT_ISA {

inline Index count_gates(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// Calls use.operator()<cell>(), so that each kind gets a loop of its own.
template <class Use>
FULLTILT_INLINE void with_cell(Cell cell, Use use) {
  using enum Cell;
  if (cell == lstm) return use.template operator()<lstm>();
  if (cell == gru) return use.template operator()<gru>();
  cell == relu ? use.template operator()<relu>() : use.template operator()<Cell::tanh>();
}

// For some units of one sample. Each pointer is at the first of them, and a row's gates lie `size` apart.
struct StepTensors {
  float* gates;            // comes with the input's part, and leaves activated
  const float* recurrent;  // the hidden state's part, up to whole vectors
  Index recurrent_stride;  // between its gates
  const float *bias, *before;
  float *after, *kept, *memory;
};

template <Cell cell>
void advance(Index size, Index units, const StepTensors t) {
  for_each_vector(units, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    const auto of_input = [&](int gate) FULLTILT_INLINE_LAMBDA { return load(t.gates + gate * size + at, lanes); };
    const auto of_hidden = [&](int gate) FULLTILT_INLINE_LAMBDA {
      const Vec product = load(t.recurrent + gate * t.recurrent_stride + at);
      return t.bias ? product + load(t.bias + gate * size + at, lanes) : product;
    };
    const auto keep = [&](int gate, Vec value) FULLTILT_INLINE_LAMBDA {
      store(t.gates + gate * size + at, value, lanes);
      return value;
    };
    const Vec first = of_input(0) + of_hidden(0);
    Vec result;
    if (cell == Cell::lstm) {
      const Vec admit = keep(0, sigmoid(first)), forget = keep(1, sigmoid(of_input(1) + of_hidden(1)));
      const Vec news = keep(2, tanh(of_input(2) + of_hidden(2))), emit = keep(3, sigmoid(of_input(3) + of_hidden(3)));
      const Vec before = load(t.memory + at, lanes), after = forget * before + admit * news;
      store(t.kept + at, before, lanes);
      store(t.memory + at, after, lanes);
      result = emit;  // which a loop of its own multiplies, since so long a chain would keep few vectors in flight
    } else if (cell == Cell::gru) {
      const Vec reset = keep(0, sigmoid(first)), update = keep(1, sigmoid(of_input(1) + of_hidden(1)));
      const Vec news = keep(2, tanh(of_input(2) + reset * of_hidden(2)));
      store(t.kept + at, of_hidden(2), lanes);
      result = news + update * (load(t.before + at, lanes) - news);
    } else {
      result = keep(0, cell == Cell::tanh ? tanh(first) : first < 0 ? Vec{} : first);
    }
    store(t.after + at, result, lanes);
  });
  if (cell != Cell::lstm) return;
  for_each_vector(units, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    store(t.after + at, load(t.after + at, lanes) * tanh(load(t.memory + at, lanes)), lanes);
  });
}

struct StepGradients {
  const float* output;
  float *gates, *recurrent, *hidden, *memory;
};

// The reverse. `g.hidden` leaves with only the part that does not pass through the weights.
template <Cell cell>
void retreat(Index size, Index units, const float* gates, const float* kept, const float* previous, StepGradients g) {
  for_each_vector(units, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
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
  });
}

}  // namespace fulltilt::FULLTILT_ISA
