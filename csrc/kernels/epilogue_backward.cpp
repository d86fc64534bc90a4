// The epilogue's gradients in two passes: one for the sums that a norm needs, one that writes the input's gradient.
//
// Both start from the "gated" gradient, which is the upstream one taken back through pooling and activation.
#include <array>

#include "kernels/activation.h"
#include "kernels/norm.h"
#include "kernels/operators.h"
#include "kernels/pooling.h"
#include "runtime/arena.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

bool is_measured(const Epilogue& epilogue) { return epilogue.norm == Norm::batch || epilogue.norm == Norm::group; }

// A place in the tensor that a pass runs over.
struct Site {
  const Position& pixel;
  const LaneCoefficients& k;
  Index channel, at;
  int lanes;

  FULLTILT_INLINE Vec read(const void* tensor) const { return load(static_cast<const float*>(tensor) + at, lanes); }
};

struct KeptGate {
  const float* gated;

  FULLTILT_INLINE Vec operator()(const Site& site, Vec) const { return site.read(gated); }
};

struct Plane {
  const float* values;  // the norm's inputs
  Index batch, height, width, channels;
};

// The tensors that a pass streams through, or null.
using Streams = std::array<const float*, 4>;

// Calls visit(site, whether it is the first of its bundle, whether the last).
template <class Visit>
FULLTILT_INLINE void for_each_site(const Plane& plane, Range run, const Coefficients& k, Streams streams, Visit visit) {
  Position next(run.begin, plane.height, plane.width), here = next;
  for_each_bundle(run, plane.channels, [&]<int Count>(Index first, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    if (c == 0) here = next;
    next = here;
    const LaneCoefficients own = k.at(c);
    FULLTILT_UNROLL
    for (const float* stream : streams) {
      if (stream) fetch_later_bundle<Count>(stream, first, plane.channels, c);
    }
    FULLTILT_UNROLL
    for (int i = 0; i < Count; ++i, next.advance())
      visit(Site{next, own, c, (first + i) * plane.channels + c, lanes}, i == 0, i + 1 == Count);
  });
}

// The sums of gate(site, value) and of its product with the centred value. The gated gradient goes to `kept`, if set.
template <class Gate>
std::vector<SumPair> sum_gated(const Plane& shared_plane, const Normaliser& norm, const Gate& shared_gate, float* kept,
                               Streams streams) {
  const Index per_set = shared_plane.batch * shared_plane.height * shared_plane.width / norm.sets();
  const auto add_run = [&](Index set, Range run, float* sums, float* products, SumPair*) {
    // Local copies, which the compiler knows that no store changes.
    const Plane plane = shared_plane;
    const Gate gate = shared_gate;
    float* const keep = kept;
    Vec sum{}, product{};
    for_each_site(plane, run, norm.of_set(set), streams,
                  [&](const Site& site, bool is_first, bool is_last) FULLTILT_INLINE_LAMBDA {
                    const Vec value = site.read(plane.values), gated = gate(site, value);
                    if (keep) store(keep + site.at, gated, site.lanes);
                    sum = is_first ? gated : sum + gated;
                    product = is_first ? gated * site.k.centred(value) : product + gated * site.k.centred(value);
                    if (is_last) add_to(sums + site.channel, sum), add_to(products + site.channel, product);
                  });
  };
  return sum_channels(norm.sets(), per_set, shared_plane.channels, add_run);
}

template <class Gate>
void write_input_gradient(const Epilogue& epilogue, const float* input, const Normaliser& norm, const Gate& shared_gate,
                          bool gate_reads_input, float* gradient, Streams streams) {
  const Index per_set = epilogue.batch * epilogue.y.input * epilogue.x.input / norm.sets();
  parallel_rows(epilogue.batch * epilogue.y.input * epilogue.x.input, epilogue.channels, [&](Range share) {
    const Gate gate = shared_gate;
    const bool measured = is_measured(epilogue);
    const float* const values = measured || gate_reads_input ? input : nullptr;
    float* const result = gradient;
    const Plane plane{values, epilogue.batch, epilogue.y.input, epilogue.x.input, epilogue.channels};
    for (Range run{0, share.begin}; run.end < share.end;) {
      run = {run.end, std::min(share.end, round_up(run.end + 1, per_set))};
      for_each_site(plane, run, norm.of_set(run.begin / per_set), streams,
                    [&](const Site& site, bool, bool) FULLTILT_INLINE_LAMBDA {
                      const Vec value = values ? site.read(values) : Vec{}, scaled = gate(site, value) * site.k.scale;
                      store(result + site.at, measured ? scaled + site.k.through_statistics(value) : scaled,
                            site.lanes);
                    });
    }
  });
}

bool tiles_exactly(const Axis& axis) {
  return axis.taps == axis.stride && axis.padding == 0 && axis.dilation == 1 && axis.input == axis.output * axis.taps;
}

// The second pass of the usual max pool, whose windows tile the input: each window is read once for all its pixels.
void write_tiled_gradient(const Epilogue& epilogue, const EpilogueTensors& tensors, const Normaliser& norm,
                          const float* gated, float* gradient) {
  const Index window_floats = epilogue.y.taps * epilogue.x.taps * epilogue.channels;
  parallel_rows(
      epilogue.batch * epilogue.y.output * epilogue.x.output, window_floats, [&, gated, gradient](Range share) {
        const Axis y = epilogue.y, x = epilogue.x;
        const Index channels = epilogue.channels, ahead = prefetch_distance(epilogue);
        const float* const input = is_measured(epilogue) ? tensors.input : nullptr;
        const std::int32_t* const argmax = tensors.argmax;
        Position at(share.begin, y.output, x.output);
        Coefficients k = norm.of_sample(at.sample);
        for (Index window = share.begin; window < share.end; ++window, at.advance()) {
          if (at.x == 0 && at.y == 0) k = norm.of_sample(at.sample);
          const Index corner = at.y * y.taps * x.input + at.x * x.taps, sample = at.sample * y.input * x.input;
          for_each_vector(channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
            const Vec scaled = load(gated + window * channels + c, lanes) * load(k.scale + c);
            const Ints picked = as_ints(load(argmax + window * channels + c, lanes));
            for (Index row = corner; row < corner + y.taps * x.input; row += x.input) {
              for (Index pixel = row; pixel < row + x.taps; ++pixel) {
                const Index offset = (sample + pixel) * channels + c;
                prefetch(gradient + offset + ahead);
                if (input) prefetch(input + offset + ahead);
                Vec result = picked == static_cast<std::int32_t>(pixel) ? scaled : Vec{};
                if (input) result += k.at(c).through_statistics(load(input + offset, lanes));
                store(gradient + offset, result, lanes);
              }
            }
          });
        }
      });
}

// Sums term(window's row, window's column, offset of its result) over the windows that cover a site.
struct Coverage {
  const Range *rows, *columns;
  Index height, width, channels;

  template <class Term>
  FULLTILT_INLINE Vec sum(const Site& site, Term term) const {
    const Range ys = rows[site.pixel.y], xs = columns[site.pixel.x];
    Vec total{};
    for (Index y = ys.begin; y < ys.end; ++y) {
      const Index row = (site.pixel.sample * height + y) * width;
      for (Index x = xs.begin; x < xs.end; ++x) total += term(y, x, (row + x) * channels + site.channel);
    }
    return total;
  }
};

template <class Activate>
class Backward {
 public:
  Backward(const Epilogue& epilogue, const EpilogueTensors& tensors, const EpilogueGradients& gradients,
           Activate activate)
      : epilogue_(epilogue), t_(tensors), gradients_(gradients), activate_(activate), norm_(epilogue, tensors) {}

  void run() {
    if (epilogue_.pool == Pool::none) {
      if (!t_.output) return both_passes(plain_gate(), true);
      const auto gate =
          [activate = activate_, output = t_.output, upstream = gradients_.output](const Site& site, Vec)
              FULLTILT_INLINE_LAMBDA { return activate.backward_from_output(site.read(output), site.read(upstream)); };
      return both_passes(gate, false);
    }
    const PoolingAxis y(epilogue_.y, epilogue_.pool), x(epilogue_.x, epilogue_.pool);
    const Coverage coverage{y.covering.data(), x.covering.data(), epilogue_.y.output, epilogue_.x.output,
                            epilogue_.channels};
    epilogue_.pool == Pool::max ? through_maxima(coverage)
                                : through_averages(coverage, y.windows.data(), x.windows.data());
  }

 private:
  auto plain_gate() const {
    return [activate = activate_, upstream = gradients_.output](const Site& site, Vec value)
               FULLTILT_INLINE_LAMBDA { return activate.backward(site.k.normalised(value), site.read(upstream)); };
  }

  // The first pass keeps the gated gradient for the second if it is the residual's, or if it is costly to compute.
  template <class Gate>
  void both_passes(const Gate& gate, bool gate_reads_input) {
    const bool needs_sums = is_measured(epilogue_) || gradients_.weight || gradients_.bias;
    const bool is_costly = !std::is_same_v<Activate, Clamp>;
    float* const kept = gradients_.residual       ? gradients_.residual
                        : needs_sums && is_costly ? gradients_.input
                                                  : nullptr;
    const float* const upstream = epilogue_.pool == Pool::none ? gradients_.output : nullptr;
    if (needs_sums || kept) {
      const Plane plane{t_.input, epilogue_.batch, epilogue_.y.input, epilogue_.x.input, epilogue_.channels};
      absorb(sum_gated(plane, norm_, gate, kept, {t_.input, upstream, t_.output, kept}));
    }
    if (!gradients_.input) return;
    if (kept)
      return write_input_gradient(epilogue_, t_.input, norm_, KeptGate{kept}, false, gradients_.input,
                                  {t_.input, kept, gradients_.input});
    write_input_gradient(epilogue_, t_.input, norm_, gate, gate_reads_input, gradients_.input,
                         {t_.input, upstream, t_.output, gradients_.input});
  }

  // Only the picked inputs have a gated gradient, so the first pass runs over the smaller, pooled tensor.
  void through_maxima(Coverage coverage) {
    const Plane pooled{t_.picked, epilogue_.batch, epilogue_.y.output, epilogue_.x.output, epilogue_.channels};
    const Buffer kept = allocate_floats(pooled.batch * pooled.height * pooled.width * pooled.channels);
    absorb(sum_gated(pooled, norm_, plain_gate(), kept.get(), {t_.picked, gradients_.output, kept.get()}));
    if (!gradients_.input) return;
    if (tiles_exactly(epilogue_.y) && tiles_exactly(epilogue_.x)) {
      return write_tiled_gradient(epilogue_, t_, norm_, kept.get(), gradients_.input);
    }
    const auto gate = [coverage, gated = kept.get(), argmax = t_.argmax, width = epilogue_.x.input](
                          const Site& site, Vec) FULLTILT_INLINE_LAMBDA {
      const auto here = static_cast<std::int32_t>(site.pixel.y * width + site.pixel.x);
      return coverage.sum(site, [&](Index, Index, Index at) FULLTILT_INLINE_LAMBDA {
        const Vec value = load(gated + at, site.lanes);
        return as_ints(load(argmax + at, site.lanes)) == here ? value : Vec{};
      });
    };
    write_input_gradient(epilogue_, t_.input, norm_, gate, false, gradients_.input, {t_.input, gradients_.input});
  }

  void through_averages(Coverage coverage, const PoolingAxis::Window* rows, const PoolingAxis::Window* columns) {
    const auto gate = [=, activate = activate_, upstream = gradients_.output](const Site& site,
                                                                              Vec value) FULLTILT_INLINE_LAMBDA {
      const Vec spread = coverage.sum(site, [&](Index y, Index x, Index at) FULLTILT_INLINE_LAMBDA {
        return load(upstream + at, site.lanes) * (rows[y].share * columns[x].share);
      });
      return activate.backward(site.k.normalised(value), spread);
    };
    both_passes(gate, t_.input != nullptr);
  }

  void absorb(std::span<const SumPair> sums) {
    if (epilogue_.norm != Norm::none) return norm_.absorb_gradient_sums(sums, gradients_);
    if (gradients_.bias) std::ranges::transform(sums, gradients_.bias, &SumPair::first);
  }

  const Epilogue& epilogue_;
  const EpilogueTensors& t_;
  const EpilogueGradients& gradients_;
  Activate activate_;
  Normaliser norm_;
};

}  // namespace

void epilogue_backward(const Epilogue& epilogue, const EpilogueTensors& tensors, const EpilogueGradients& gradients) {
  with_activation(epilogue.activation, [&](auto activate) { Backward(epilogue, tensors, gradients, activate).run(); });
}

}  // namespace fulltilt::FULLTILT_ISA
