#include "plans/steps.h"

#include <array>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/host_product.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

// Becomes any scalar, so that a list of them fills a struct and the structs within it.
struct Field {
  const Word& word;
  const Run& run;

  template <class Scalar>
    requires std::is_scalar_v<Scalar>
  operator Scalar() const {
    if constexpr (std::is_same_v<Scalar, const Peers*>) {
      return word.number != 0 ? run.peers : nullptr;
    } else if constexpr (std::is_pointer_v<Scalar>) {
      return reinterpret_cast<Scalar>(word.address);
    } else if constexpr (std::is_same_v<Scalar, std::uint64_t>) {  // a seed, which each step draws anew
      return word.address ? *reinterpret_cast<const Scalar*>(word.address) : 0;
    } else if constexpr (std::is_enum_v<Scalar>) {
      return static_cast<Scalar>(static_cast<int>(word.number));
    } else {
      return static_cast<Scalar>(word.number);
    }
  }
};

#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

template <class Argument, class... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { Argument{std::declval<Fields>()..., std::declval<Field>()}; }) {
    return count_fields<Argument, Fields..., Field>();
  } else {
    return sizeof...(Fields);
  }
}

template <class Argument, std::size_t... Place>
Argument fill(const Run& run, const Word* words, std::index_sequence<Place...>) {
  return Argument{Field{words[Place], run}...};
}

template <class Argument>
Argument take(const Run& run, const Word*& words) {
  constexpr std::size_t count = count_fields<Argument>();
  return fill<Argument>(run, std::exchange(words, words + count), std::make_index_sequence<count>{});
}

template <auto Function, class... Arguments>
constexpr StepKind kind_taking(const char* name) {
  return {name, (count_fields<Arguments>() + ...), [](const Run& run, const Word* words) {
            // Braces evaluate from left to right.
            const std::tuple<Arguments...> arguments{take<Arguments>(run, words)...};
            std::apply(
                [&](const Arguments&... each) {
                  if constexpr (std::is_member_pointer_v<decltype(Function)>) {
                    (run.kernels.*Function)(each...);
                  } else {
                    Function(run.kernels, each...);
                  }
                },
                arguments);
          }};
}

template <auto Entry, class... Arguments>
constexpr StepKind kind_of(const char* name, void (*Kernels::*)(Arguments...)) {
  return kind_taking<Entry, std::remove_cvref_t<Arguments>...>(name);
}

template <auto Function, class... Arguments>
constexpr StepKind kind_of(const char* name, void (*)(const Kernels&, Arguments...)) {
  return kind_taking<Function, std::remove_cvref_t<Arguments>...>(name);
}

template <auto Function>
constexpr StepKind kind(const char* name) {
  return kind_of<Function>(name, Function);
}

// `went_direct`, which may be null, tells the weights' gradient whether the values made Winograd give way.
void convolve(const Kernels& kernels, const Convolution& shape, const Method& method, const float* input,
              const float* weight, const float* bias, float* output, float* went_direct, double* moments) {
  const bool gave_way = kernels.convolve(shape, method, input, weight, bias, output, moments);
  if (went_direct) *went_direct = gave_way;
}

void input_gradient(const Kernels& kernels, const Convolution& shape, const Method& method, const float* upstream,
                    const float* weight, const float* bias, float* result, float* went_direct) {
  const bool gave_way = kernels.input_gradient(shape, method, upstream, weight, bias, result);
  if (went_direct) *went_direct = gave_way;
}

void weight_gradient(const Kernels& kernels, const Convolution& shape, const Method& method, const float* upstream,
                     const float* input, float* result, const float* went_direct) {
  Method own = method;
  if (went_direct && *went_direct != 0) own.algorithm = Algorithm::direct;
  kernels.weight_gradient(shape, own, upstream, input, result);
}

// Without `batch_sizes`, every step has the whole batch.
struct Sequences {
  Cell cell;
  Index hidden_size, directions, steps, batch;
  const Index* batch_sizes;
  Multiplier multiplier;
  Index cached_floats;

  std::vector<Index> sizes() const {
    return batch_sizes ? std::vector<Index>(batch_sizes, batch_sizes + steps) : std::vector<Index>(steps, batch);
  }
};

// These take the tensors of two directions, of which the second's may be null.
void recurrence_forward(const Kernels& kernels, const Sequences& s, const RecurrenceTensors& forwards,
                        const RecurrenceTensors& backwards, float* output) {
  const std::array tensors{forwards, backwards};
  kernels.recurrence_forward({s.cell, s.hidden_size, s.directions, s.sizes(), s.multiplier, s.cached_floats},
                             std::span(tensors).first(s.directions), output);
}

void recurrence_backward(const Kernels& kernels, const Sequences& s, const RecurrenceTensors& forwards,
                         const RecurrenceTensors& backwards, const RecurrenceGradients& of_forwards,
                         const RecurrenceGradients& of_backwards, const float* upstream) {
  const std::array tensors{forwards, backwards};
  const std::array gradients{of_forwards, of_backwards};
  kernels.recurrence_backward({s.cell, s.hidden_size, s.directions, s.sizes(), s.multiplier, s.cached_floats},
                              std::span(tensors).first(s.directions), std::span(gradients).first(s.directions),
                              upstream);
}

void copy_bytes(const Kernels&, Index count, const char* source, char* target) {
  parallel_rows(ceil_div(count, 4), 1, [=](Range floats) {
    std::memcpy(target + 4 * floats.begin, source + 4 * floats.begin,
                std::min(4 * floats.end, count) - 4 * floats.begin);
  });
}

void multiply_in_halves(const Kernels&, Element element, const HostMatrix& left, const HostMatrix& right,
                        const HostMatrix& out) {
  multiply_halves(element, left, right, out);
}

constexpr std::array kKinds{
    kind<convolve>("convolve"),
    kind<&Kernels::convolve_and_activate>("convolve_and_activate"),
    kind<input_gradient>("input_gradient"),
    kind<weight_gradient>("weight_gradient"),
    kind<&Kernels::attention_forward>("attention_forward"),
    kind<&Kernels::attention_backward>("attention_backward"),
    kind<recurrence_forward>("recurrence_forward"),
    kind<recurrence_backward>("recurrence_backward"),
    kind<&Kernels::sum_rows>("sum_rows"),
    kind<&Kernels::epilogue_forward>("epilogue_forward"),
    kind<&Kernels::epilogue_backward>("epilogue_backward"),
    kind<&Kernels::transpose>("transpose"),
    kind<&Kernels::multiply_matrices>("multiply_matrices"),
    kind<multiply_in_halves>("multiply_halves"),
    kind<&Kernels::extreme>("extreme"),
    kind<&Kernels::softmax>("softmax"),
    kind<&Kernels::gather>("gather"),
    kind<&Kernels::scatter_add>("scatter_add"),
    kind<&Kernels::propagate>("propagate"),
    kind<&Kernels::row_norm_forward>("row_norm_forward"),
    kind<&Kernels::row_norm_backward>("row_norm_backward"),
    kind<&Kernels::cross_entropy_forward>("cross_entropy_forward"),
    kind<&Kernels::cross_entropy_backward>("cross_entropy_backward"),
    kind<copy_bytes>("copy_bytes"),
};

}  // namespace

std::span<const StepKind> step_kinds() { return kKinds; }

}  // namespace fulltilt
