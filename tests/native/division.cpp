// division_tests: how the kernels divide their work on machines that are not at hand. It prints a row for each case.
//
// The compiler is told to call a function at each load and store, as it would for a sanitizer, and those calls are the
// measure of work. This file takes the place of runtime/threads.cpp, and plays the tasks out on cores of given speeds.
#include <functional>
#include <numeric>

#include "check.h"
#include "runtime/instruction_sets.h"
#include "runtime/pointwise.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

constexpr double kCostOfSharing = 2000;  // in accesses, for one round of tasks: about a microsecond

double accesses = 0;
std::vector<double> speeds;  // of the cores

struct Tally {
  double shared = 0, shared_time = 0, rounds = 0;  // the work in tasks, how long it took, and how often it was shared
  double heaviest = 0, tasks = 0;                  // the work and the tasks of the largest round
} tally;

struct Outcome {
  double time, serial_share, balance, tasks;
};

Outcome play(std::vector<double> cores, const std::function<void()>& kernel) {
  speeds = std::move(cores), tally = {}, accesses = 0;
  kernel();
  const double serial = accesses - tally.shared, capacity = std::reduce(speeds.begin(), speeds.end());
  return {serial + tally.shared_time + tally.rounds * kCostOfSharing, serial / accesses,
          tally.shared / capacity / tally.shared_time, tally.tasks};
}

void report(const std::string& name, const std::function<void()>& kernel) {
  const auto on = [&](int fast, int slow = 0) {
    std::vector<double> cores(fast, 1);
    cores.resize(fast + slow, 0.4);
    return play(cores, kernel);
  };
  const double alone = on(1).time;
  std::printf("%s", name.c_str());
  for (const int threads : {16, 64}) {
    const Outcome o = on(threads);
    std::printf(";%.0f;%.2f;%.4f;%.1f", o.tasks, o.balance, o.serial_share, alone / o.time);
  }
  std::printf(";%.2f\n", on(6).time / on(6, 4).time);
}

void convolution(const Kernels& k, const std::string& name, const Convolution& c, const Method& method) {
  Floats input = random_floats(c.batch * c.y.input * c.x.input * c.in_channels);
  Floats weight = random_floats(c.out_channels * c.in_channels / c.groups * c.y.taps * c.x.taps);
  Floats output(c.batch * c.y.output * c.x.output * c.out_channels), of_input = input, of_weight = weight;
  Exact moments(2 * c.out_channels);
  Method unchecked = method;
  unchecked.checks_magnitudes = false;
  report(name + ": result", [&] { k.convolve(c, method, &input[0], &weight[0], nullptr, &output[0], &moments[0]); });
  report(name + ": input gradient",
         [&] { k.input_gradient(c, unchecked, &output[0], &weight[0], nullptr, &of_input[0]); });
  report(name + ": weight gradient", [&] { k.weight_gradient(c, unchecked, &output[0], &input[0], &of_weight[0]); });
}

void attention(const Kernels& k) {
  const Attention a{2, 8, 2, 512, 512, 64, 64, 0.125f, -INFINITY, true, false, true, 0, 0, 0};
  Floats query = random_floats(2 * 8 * 512 * 64), key = random_floats(2 * 2 * 512 * 64), statistics(2 * 8 * 512 * 2);
  Floats output = query, of_query = query, of_key = key, of_value = key;
  const auto rows = [&]<class Value>(Value* data, Index heads) {
    return Rows<Value>{data, heads * 512 * 64, 512 * 64, 64};
  };
  const float *queries = &query[0], *keys = &key[0];
  const AttentionTensors t{rows(queries, 8), rows(keys, 2), rows(keys, 2), {}, {}, rows(&output[0], 8), &statistics[0]};
  const AttentionGradients g{rows(queries, 8), rows(&of_query[0], 8), rows(&of_key[0], 2), rows(&of_value[0], 2), {}};
  report("attention with 2 key heads: forward", [&] { k.attention_forward(a, t); });
  report("attention with 2 key heads: backward", [&] { k.attention_backward(a, t, g); });
}

void recurrence(const Kernels& k) {
  constexpr Index kSteps = 24, kBatch = 16, kSize = 512;
  const std::vector<Index> batch_sizes(kSteps, kBatch);
  const Recurrence r{Cell::lstm, kSize, 1, batch_sizes};
  Floats gates(kSteps * kBatch * 4 * kSize), of_gates = gates, kept(kSteps * kBatch * kSize), previous = kept;
  Floats output = kept, hidden(kBatch * kSize), memory = hidden, weight(4 * kSize * kSize);
  const RecurrenceTensors t{&gates[0], &kept[0], &previous[0], &hidden[0], &memory[0], &weight[0], nullptr};
  const RecurrenceGradients g{&of_gates[0], &of_gates[0], &hidden[0], &memory[0]};
  report("LSTM of batch 16: forward", [&] { k.recurrence_forward(r, {&t, 1}, &output[0]); });
  report("LSTM of batch 16: backward", [&] { k.recurrence_backward(r, {&t, 1}, {&g, 1}, &output[0]); });
}

void passes(const Kernels& k) {
  constexpr Index kRows = 4096, kColumns = 768;
  Floats x = random_floats(kRows * kColumns), y = x, z = x, weight = random_floats(kColumns), sums = weight;
  Floats more = weight, statistics(2 * kRows);
  report("bias gradient", [&] { k.sum_rows(kRows, kColumns, &x[0], &sums[0]); });
  const RowNorm norm{kRows, kColumns, 1e-5f, true};
  const RowNormTensors rows{&x[0], nullptr, &weight[0], &weight[0], &x[0], &y[0], &statistics[0]};
  report("layer norm: forward", [&] { k.row_norm_forward(norm, {}, rows); });
  report("layer norm: backward",
         [&] { k.row_norm_backward(norm, {}, rows, {&y[0], nullptr, &z[0], &sums[0], &more[0], nullptr}); });
  const Axis axis{32, 32};
  const Epilogue e{12,         256,  Norm::batch, 256,  1e-5, 0.1, {ActivationKind::clamp, 0, NAN},
                   Pool::none, axis, axis,        false};
  const EpilogueTensors t{&x[0],          nullptr, &weight[0], &weight[0], nullptr, nullptr,
                          &statistics[0], &y[0],   nullptr,    nullptr,    nullptr};
  report("batch norm: forward", [&] { k.epilogue_forward(e, t); });
  report("batch norm: backward", [&] { k.epilogue_backward(e, t, {&x[0], &z[0], nullptr, &sums[0], &more[0]}); });
  float steps = 0;
  const Parameter parameter{kRows * kColumns, &x[0], &y[0], &z[0], &z[0], nullptr, &steps};
  report("Adam", [&] { k.adam({1e-3, 0.9, 0.999, 1e-8, 0, false, false}, {&parameter, 1}); });
  std::vector<Index> ends(200'000);
  for (Index& end : ends) end = between(0, 20'000 - 1);
  const Edges edges{std::ssize(ends), 20'000, 20'000, 64, &ends[0], &ends[0], nullptr};
  report("messages along edges", [&] { k.propagate(edges, nullptr, &x[0], &y[0]); });
}

}  // namespace

Index thread_count() { return std::ssize(speeds); }

// Each task goes to the core that is free first.
void run_tasks(Index count, void (*run)(Index, const void*), const void* context) {
  const double before = accesses;
  std::vector<double> busy(speeds.size());
  for (Index task = 0; task < count; ++task) {
    const double start = accesses;
    run(task, context);
    const auto core = std::ranges::min_element(busy);
    *core += (accesses - start) / speeds[core - busy.begin()];
  }
  if (count <= 1 || thread_count() == 1) return;
  tally.shared += accesses - before, tally.shared_time += std::ranges::max(busy), ++tally.rounds;
  if (accesses - before > tally.heaviest) tally.heaviest = accesses - before, tally.tasks = count;
}

}  // namespace fulltilt

#define FULLTILT_COUNT(size)                                              \
  extern "C" void __asan_load##size##_noabort() { ++fulltilt::accesses; } \
  extern "C" void __asan_store##size##_noabort() { ++fulltilt::accesses; }
FULLTILT_COUNT(1)
FULLTILT_COUNT(2)
FULLTILT_COUNT(4)
FULLTILT_COUNT(8)
FULLTILT_COUNT(16)
FULLTILT_COUNT(N)
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init() {}
extern "C" void __asan_after_dynamic_init() {}

int main() {
  using namespace fulltilt;
  const Kernels& k = *usable_kernels()[0];
  const Method winograd{Algorithm::winograd, {6, 3}, {6, 3}, true}, direct{Algorithm::direct};
  convolution(k, "linear layer", square(1024, 768, 768, 1, 1), direct);
  convolution(k, "linear layer of 32 rows", square(32, 2048, 2048, 1, 1), direct);
  convolution(k, "3x3 of 64 channels", square(16, 64, 64, 56, 3), winograd);
  convolution(k, "3x3 of 256 channels", square(16, 256, 256, 14, 3), winograd);
  convolution(k, "3x3 with a stride", square(16, 64, 128, 28, 3, 2), direct);
  convolution(k, "first layer", square(8, 3, 32, 128, 3), direct);
  convolution(k, "depthwise", square(8, 96, 96, 56, 3, 1, 96), {Algorithm::depthwise});
  attention(k);
  recurrence(k);
  passes(k);
}
