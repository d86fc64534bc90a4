// Norm, residual, activation and pooling in one pass over the input, after one for the statistics.
#include <limits>

#include "kernels/activation.h"
#include "kernels/norm.h"
#include "kernels/operators.h"
#include "kernels/pooling.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

template <class Activate>
void map_pixels(const Epilogue& epilogue, const EpilogueTensors& tensors, const Normaliser& norm,
                Activate shared_activate) {
  const Index per_set = epilogue.batch * epilogue.y.input * epilogue.x.input / norm.sets();
  parallel_rows(norm.sets() * per_set, epilogue.channels, [&](Range share) {
    // Local copies, which the compiler knows that no store changes.
    const Activate activate = shared_activate;
    const EpilogueTensors t = tensors;
    const Index channels = epilogue.channels;
    for (Index pixel = share.begin; pixel < share.end;) {
      const Coefficients k = norm.of_set(pixel / per_set);
      const Range run{pixel, std::min(share.end, round_up(pixel + 1, per_set))};
      for_each_bundle(run, channels, [&]<int Count>(Index first, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
        const LaneCoefficients own = k.at(c);
        fetch_later_bundle<Count>(t.input, first, channels, c), fetch_later_bundle<Count>(t.output, first, channels, c);
        if (t.residual) fetch_later_bundle<Count>(t.residual, first, channels, c);
        FULLTILT_UNROLL
        for (int i = 0; i < Count; ++i) {
          const Index at = (first + i) * channels + c;
          Vec value = own.normalised(load(t.input + at, lanes));
          if (t.residual) value += load(t.residual + at, lanes);
          store(t.output + at, activate(value), lanes);
        }
      });
      pixel = run.end;
    }
  });
}

struct Window {
  const float* sample;
  PoolingAxis::Window y, x;
  Index output;  // the offset of its result
};

// Calls reduce(window, coefficients, channel, lanes). Few windows, as in global pooling, are also split by channel.
template <class Reduce>
void for_each_window(const Epilogue& epilogue, const float* input, const Normaliser& norm,
                     const Reduce& shared_reduce) {
  const PoolingAxis y(epilogue.y, epilogue.pool), x(epilogue.x, epilogue.pool);
  const Index channels = epilogue.channels, sample_floats = epilogue.y.input * epilogue.x.input * channels;
  const Index windows = epilogue.batch * epilogue.y.output * epilogue.x.output,
              wanted = tasks_for_pass(epilogue.batch * sample_floats);
  const Index parts = std::min(windows, wanted), block = round_up(ceil_div(channels, wanted / parts), kLanes);
  run_tasks(parts * ceil_div(channels, block), [&](Index task) {
    const Reduce reduce = shared_reduce;
    const Range share = Range{0, windows}.part(task % parts, parts);
    const Range mine = Range{0, channels}.block(task / parts * block, block);
    Position at(share.begin, epilogue.y.output, epilogue.x.output);
    Coefficients k = norm.of_sample(at.sample);
    for (Index index = share.begin; index < share.end; ++index, at.advance()) {
      if (at.x == 0 && at.y == 0) k = norm.of_sample(at.sample);
      const Window window{input + at.sample * sample_floats, y.windows[at.y], x.windows[at.x], index * channels};
      for_each_vector(mine.size(),
                      [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA { reduce(window, k, mine.begin + c, lanes); });
    }
  });
}

// As in PyTorch, the first of equal values wins, and NaN beats all.
template <class Activate>
void pool_maxima(const Epilogue& epilogue, const EpilogueTensors& t, const Normaliser& norm, Activate activate) {
  const Index channels = epilogue.channels, width = epilogue.x.input, down = epilogue.y.dilation,
              right = epilogue.x.dilation;
  const Index ahead = prefetch_distance(epilogue);
  const bool activate_first = epilogue.activate_before_max;
  const auto reduce = [=](const Window& w, const Coefficients& k, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    Vec best = splat(-std::numeric_limits<float>::infinity()), picked = best;
    Ints argmax = Ints{} + static_cast<std::int32_t>(w.y.first * width + w.x.first);
    for (Index i = 0; i < w.y.count; ++i) {
      Index pixel = (w.y.first + i * down) * width + w.x.first;
      for (Index j = 0; j < w.x.count; ++j, pixel += right) {
        prefetch(w.sample + pixel * channels + c + ahead);
        const Vec input = load(w.sample + pixel * channels + c, lanes), normalised = k.at(c).normalised(input);
        const Vec value = activate_first ? activate(normalised) : normalised;
        const Ints wins = (value > best) | (value != value);
        best = wins ? value : best;
        picked = wins ? input : picked;
        argmax = wins ? Ints{} + static_cast<std::int32_t>(pixel) : argmax;
      }
    }
    store(t.output + w.output + c, activate_first ? best : activate(best), lanes);
    if (!t.picked) return;
    store(t.picked + w.output + c, picked, lanes);
    store(t.argmax + w.output + c, as_floats(argmax), lanes);
  };
  for_each_window(epilogue, t.input, norm, reduce);
}

template <class Activate>
void pool_averages(const Epilogue& epilogue, const EpilogueTensors& t, const Normaliser& norm, Activate activate) {
  constexpr Index kLongestSum = 256;  // summed apart, which keeps the rounding error of a long signal small
  const Index channels = epilogue.channels, width = epilogue.x.input;
  const auto reduce = [=](const Window& w, const Coefficients& k, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    Vec total{};
    for (Index y = w.y.first; y < w.y.first + w.y.count; ++y) {
      const float* row = w.sample + (y * width + w.x.first) * channels + c;
      for (Index start = 0; start < w.x.count; start += kLongestSum) {
        Vec sum{};
        for (Index x = start; x < std::min(start + kLongestSum, w.x.count); ++x) {
          sum += activate(k.at(c).normalised(load(row + x * channels, lanes)));
        }
        total += sum;
      }
    }
    store(t.output + w.output + c, total * (w.y.share * w.x.share), lanes);
  };
  for_each_window(epilogue, t.input, norm, reduce);
}

}  // namespace

void epilogue_forward(const Epilogue& epilogue, const EpilogueTensors& tensors) {
  if (epilogue.norm != Norm::none) measure_statistics(epilogue, tensors);
  const Normaliser norm(epilogue, tensors);
  with_activation(epilogue.activation, [&](auto activate) {
    if (epilogue.pool == Pool::none) return map_pixels(epilogue, tensors, norm, activate);
    if (epilogue.pool == Pool::max) return pool_maxima(epilogue, tensors, norm, activate);
    pool_averages(epilogue, tensors, norm, activate);
  });
}

}  // namespace fulltilt::FULLTILT_ISA
