#include "runtime/pointwise.h"

#include <bit>
#include <cfloat>
#include <deque>
#include <numeric>

#include "guarded.h"

namespace fulltilt {
namespace {

using enum Opcode;
using Indices = std::vector<Index>;

template <class Values>
std::uintptr_t at(const Values& values) {
  return reinterpret_cast<std::uintptr_t>(values.data());
}

Indices random_shape() {
  Indices shape(one_of({0, 1, 2, 2, 2, 3, 3, 4, 5, 8}));
  Index room = one_of({100, 3000, 3000, 40'000});
  for (Index& length : shape) {
    length = std::min(room, one_of({1, 2, 3, 4, 10, 16, 32, 64, between(1, 70), between(1, 300), between(1, 5000)}));
    room /= length;
  }
  std::ranges::shuffle(shape, generator);
  return shape;
}

// Where each index of a shape lies in an operand.
struct Layout {
  Indices strides, places;
  Index size = 1;

  Layout(const Indices& shape, bool may_repeat, bool may_skip) : strides(shape.size()) {
    Indices order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (between(0, 3) == 0) std::ranges::shuffle(order, generator);
    const Index repeats = may_repeat ? one_of({0, 0, 2, 2, 4}) : 0, skips = may_skip ? one_of({0, 0, 0, 2}) : 0;
    for (const Index dim : order) {
      if (between(0, 3) < repeats) continue;
      strides[dim] = size + (between(0, 3) < skips ? between(1, 3) : 0);
      size = strides[dim] * shape[dim];
    }
    places = {may_skip ? one_of({0, 0, 5}) : 0};
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      Indices finer;
      for (const Index place : places) {
        for (Index i = 0; i < shape[dim]; ++i) finer.push_back(place + i * strides[dim]);
      }
      places = finer;
    }
    size = places.back() + 1;
  }
};

// Builds a program and works out its results on the way. Values are small whole numbers, so all of them are exact.
class RandomProgram {
 public:
  explicit RandomProgram(const Kernels& kernels) : kernels_(kernels), shape_(random_shape()) {
    count_ = std::accumulate(shape_.begin(), shape_.end(), Index{1}, std::multiplies());
    between(0, 4) ? add_load(one_of({0, 0, 0, 1, 2})) : add_constant();
    for (Index left = one_of({0, 0, 1, 4, 12, count_ < 3000 ? 100 : 6}); left > 0; --left) {
      const Index kind = between(0, 11);
      if (kind < 3) add_load(one_of({0, 0, 0, 1, 2}));
      if (kind == 3) between(0, 1) ? add_constant() : add_dropout();
      if (kind > 3 && kind < 10) add_arithmetic();
      if (kind >= 10) add_output(any_register());
    }
    add_output(last_);
  }

  void check() const {
    kernels_.pointwise(Pointwise(program_, shape_, strides_, offsets_), operands_);
    for (const auto& [operand, exact, opcode] : outputs_) {
      for (std::size_t i = 0; i < exact.size(); ++i) {
        const double found = opcode == store_mask      ? reinterpret_cast<const std::uint8_t*>(operand)[i]
                             : opcode == store_integer ? reinterpret_cast<const Index*>(operand)[i]
                                                       : double{reinterpret_cast<const float*>(operand)[i]};
        if (found != exact[i]) require(false, "pointwise opcode " + std::to_string(static_cast<int>(opcode)));
      }
    }
  }

 private:
  static constexpr double kUntouched = 77;

  struct Output {
    std::uintptr_t operand;
    Exact exact;
    Opcode opcode;
  };

  int any_register() const {
    const auto n = static_cast<int>(between(0, 1) ? last_ : between(0, last_));
    return values_[n].empty() ? any_register() : n;
  }

  void add(const Instruction& instruction, Exact values) {
    if (!values.empty()) last_ = std::ssize(program_);
    program_.push_back(instruction);
    values_.push_back(std::move(values));
  }

  // Types are 0 for floats, 1 for bytes and 2 for integers.
  int add_operand(const Layout& layout, Index type, const Exact& values) {
    strides_.insert(strides_.end(), layout.strides.begin(), layout.strides.end());
    offsets_.push_back(layout.places[0]);
    operands_.push_back(type == 0   ? at(floats_.emplace_back(Floats(values.begin(), values.end())))
                        : type == 1 ? at(bytes_.emplace_back(std::vector<std::uint8_t>(values.begin(), values.end())))
                                    : at(integers_.emplace_back(Indices(values.begin(), values.end()))));
    return std::ssize(operands_) - 1;
  }

  void add_load(Index type) {
    const Layout layout(shape_, true, true);
    Exact stored(layout.size, type == 0 ? NAN : kUntouched), values;
    for (const Index place : layout.places) stored[place] = type == 1 ? between(0, 1) : between(-5, 5);
    for (const Index place : layout.places) values.push_back(stored[place]);
    add({.opcode = type == 0   ? load
                   : type == 1 ? load_mask
                               : load_integer,
         .operand = add_operand(layout, type, stored)},
        values);
  }

  void add_constant() {
    const double value = between(-5, 5);
    add({.opcode = constant, .first = value}, Exact(count_, value));
  }

  // A mask depends on nothing but the seed and the places, so a flat one can stand for it.
  void add_dropout() {
    const Layout layout(shape_, true, true);
    const int seed = add_operand(layout, 2, {static_cast<double>(generator())});
    Floats flat(layout.size);
    const Pointwise draw({{.opcode = dropout, .first = 0.5}, {.opcode = store, .a = 0, .operand = 1}},
                         Indices{layout.size}, Indices{1, 1}, Indices{0, 0});
    kernels_.pointwise(draw, std::vector{operands_[seed], at(flat)});
    Exact values;
    for (const Index place : layout.places) values.push_back(flat[place]);
    add({.opcode = dropout, .operand = seed, .first = 0.5}, values);
  }

  void add_arithmetic() {
    const int a = any_register(), b = any_register(), c = any_register();
    const Instruction choices[]{{Opcode::add, a, b},
                                {subtract, a, b},
                                {multiply, a, b},
                                {maximum, a, b},
                                {minimum, a, b},
                                {equal, a, b},
                                {less, a, b},
                                {less_equal, a, b},
                                {absolute, a},
                                {select, a, b, c},
                                {.opcode = affine, .a = a, .first = -2, .second = 1},
                                {.opcode = activate, .a = a, .first = -1, .second = 3},
                                {.opcode = slope, .a = a, .b = b, .first = 0, .second = NAN}};
    const Index choice = between(0, std::ssize(choices) - 1);
    Exact values(count_);
    for (Index i = 0; i < count_; ++i) {
      const double x = values_[a][i], y = values_[b][i], z = values_[c][i];
      const double results[]{
          x + y,         x - y,       x * y,     std::max(x, y), std::min(x, y),         1. * (x == y), 1. * (x < y),
          1. * (x <= y), std::abs(x), x ? y : z, 1 - 2 * x,      std::clamp(x, -1., 3.), x > 0 ? y : 0};
      if (std::abs(values[i] = results[choice]) > 200) return;
    }
    add(choices[choice], values);
  }

  void add_output(int a) {
    const Index kind = one_of({0, 0, 0, 1, 2, 3, 3, 3});
    const Opcode opcode = kind == 0 ? store : kind == 1 ? store_mask : kind == 2 ? store_integer : sum;
    const Layout layout(shape_, opcode == sum, opcode != sum);
    Exact exact(layout.size, kUntouched);
    const int operand = add_operand(layout, kind % 3, exact);
    for (const Index place : layout.places) exact[place] = 0;
    for (Index i = 0; i < count_; ++i) exact[layout.places[i]] += kind == 1 ? values_[a][i] != 0 : values_[a][i];
    add({.opcode = opcode, .a = a, .operand = operand}, {});
    outputs_.push_back({operands_[operand], exact, opcode});
  }

  const Kernels& kernels_;
  const Indices shape_;
  Index count_;
  int last_ = 0;
  std::vector<Instruction> program_;
  std::vector<Exact> values_;
  Indices strides_, offsets_;
  std::vector<std::uintptr_t> operands_;
  std::deque<Guarded<float>> floats_;
  std::deque<Guarded<std::uint8_t>> bytes_;
  std::deque<Guarded<Index>> integers_;
  std::vector<Output> outputs_;
};

Floats apply(const Kernels& kernels, Instruction instruction, const Floats& x, const Floats& y) {
  Floats found = unwritten(x.size());
  const Pointwise p({{load}, {.opcode = load, .operand = 1}, instruction, {.opcode = store, .a = 2, .operand = 2}},
                    Indices{std::ssize(x)}, Indices{1, 1, 1}, Indices(3));
  kernels.pointwise(p, std::vector{at(x), at(y), at(found)});
  return found;
}

float any_normal_float() {
  switch (between(0, 4)) {
    case 0: {
      const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(generator()));
      return std::isnormal(value) ? value : 1;
    }
    case 1:
      return static_cast<float>(between(-70'000, 70'000) * (M_PI / 2));
    case 2:
      return between(-40, 40);
    default:
      return std::ldexp(random_floats(1)[0], between(-8, 6)) + one_of({0, 0, 1});
  }
}

void test_functions(const Kernels& kernels) {
  const float specials[]{0,   1,      2,     3,     0.5,     2.5,     1e-30,   FLT_MIN, FLT_MAX,  INFINITY,
                         NAN, 88.72f, 88.73, 87.3f, 8388609, 1e5 + 1, 0x1p24f, 1e10,    0.999999, 1.0000001};
  Floats x, y;
  for (int i = 0; i < 4 * 20 * 20; ++i) {
    x.push_back(specials[i / 4 % 20] * (i & 1 ? -1 : 1)), y.push_back(specials[i / 80] * (i & 2 ? -1 : 1));
  }
  for (Index left = between(1000, 1100); left > 0; --left) {
    x.push_back(any_normal_float());
    // Some powers span the whole range of floats, whatever the base.
    y.push_back(left % 2 ? any_normal_float() : 64 * random_floats(1)[0] / std::log2(std::abs(x.back())));
  }
  const struct {
    Opcode opcode;
    double (*exact)(double, double);
    double units;  // in the last place
  } functions[]{
      {divide, [](double a, double b) { return a / b; }, 1},
      {power, [](double a, double b) { return std::pow(a, b); }, 2},
      {maximum, [](double a, double b) { return a > b || a != a ? a : b; }, 0},
      {minimum, [](double a, double b) { return a < b || a != a ? a : b; }, 0},
      {less_equal, [](double a, double b) { return 1. * (a <= b); }, 0},
      {Opcode::floor, [](double a, double) { return std::floor(a); }, 0},
      {square_root, [](double a, double) { return std::sqrt(a); }, 1},
      {Opcode::exp, [](double a, double) { return std::exp(a); }, 2},
      {Opcode::expm1, [](double a, double) { return std::expm1(a); }, 2},
      {Opcode::log, [](double a, double) { return std::log(a); }, 2},
      {Opcode::log1p, [](double a, double) { return std::log1p(a); }, 2},
      {Opcode::sin, [](double a, double) { return std::sin(a); }, 2},
      {Opcode::cos, [](double a, double) { return std::cos(a); }, 2},
      {Opcode::erf, [](double a, double) { return std::erf(a); }, 2},
  };
  for (const auto& [opcode, function, units] : functions) {
    const Floats found = apply(kernels, {opcode, 0, opcode <= less_equal ? 1 : -1}, x, y);
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double exact = function(x[i], y[i]);
      const bool has_free_sign = std::isnan(exact) || opcode == maximum || opcode == minimum;
      const bool is_close = is_same(found[i], static_cast<float>(exact)) ||
                            (std::isfinite(exact) && std::abs(found[i] - exact) <= units * 0x1p-23 * std::abs(exact)) ||
                            (found[i] == 0 && std::abs(exact) < 1.0001 * FLT_MIN);
      if (is_close && (has_free_sign || std::signbit(found[i]) == std::signbit(exact))) continue;
      std::fprintf(stderr, "%.9g and %.9g gave %.9g, not %.9g\n", x[i], y[i], found[i], exact);
      require(false, "function " + std::to_string(static_cast<int>(opcode)));
    }
  }
}

void test_activations(const Kernels& kernels) {
  const Floats x = random_floats(between(1, 200)), upstream = random_floats(x.size());
  const std::pair<ActivationKind, double (*)(double)> kinds[]{
      {ActivationKind::leaky_relu, [](double a) { return a > 0 ? a : a / 4; }},
      {ActivationKind::elu, [](double a) { return a > 0 ? a : std::expm1(a) / 4; }},
      {ActivationKind::tanh, [](double a) { return std::tanh(a); }},
      {ActivationKind::sigmoid, [](double a) { return 1 / (1 + std::exp(-a)); }},
      {ActivationKind::silu, [](double a) { return a / (1 + std::exp(-a)); }},
      {ActivationKind::gelu, [](double a) { return a * std::erfc(-a / std::sqrt(2)) / 2; }}};
  for (const auto& [kind, function] : kinds) {
    Exact values, slopes;
    for (std::size_t i = 0; i < x.size(); ++i) {
      values.push_back(function(x[i]));
      slopes.push_back((function(x[i] + 1e-8) - function(x[i] - 1e-8)) / 2e-8 * upstream[i]);
    }
    require_close(apply(kernels, {activate, 0, -1, -1, 0, 0.25, 0, kind}, x, upstream), values, "activation");
    require_close(apply(kernels, {slope, 0, 1, -1, 0, 0.25, 0, kind}, x, upstream), slopes, "slope");
  }
}

void test_dropout_and_corners(const Kernels& kernels) {
  const Floats x(between(1, 9000), 1e-20f);
  const Indices seed{between(0, 1 << 30)};
  Floats found = unwritten(x.size());
  const auto run = [&](Instruction first, Opcode last, const Indices& shape, const Indices& strides) {
    const Pointwise p({first, {.opcode = last, .a = 0, .operand = 1}}, shape, strides, Indices(2));
    kernels.pointwise(p, std::vector{at(seed), at(found)});
  };
  run({.opcode = dropout, .first = 0.25}, store, {std::ssize(x)}, {1, 1});
  const double dropped = std::ranges::count(found, 0.f), kept = std::ranges::count(found, 4.f / 3);
  require(dropped + kept == x.size() && std::abs(dropped - 0.25 * x.size()) < 3 * std::sqrt(x.size()), "dropout");
  run({.opcode = dropout, .first = 1}, store, {std::ssize(x)}, {1, 1});
  require(found == Floats(x.size()), "dropout of everything");
  found = unwritten(x.size());
  run({load}, sum, {0, std::ssize(x)}, {std::ssize(x), 1, 0, 1});
  require(found == Floats(x.size()), "sums of nothing");
  require(apply(kernels, {multiply, 0, 1}, x, x) == Floats(x.size()), "denormals count as zero");
  require(x[0] * x[0] > 0, "the caller gets its denormals back");
}

}  // namespace

void test_pointwise(const Kernels& kernels) {
  for (int i = 0; i < 6; ++i) RandomProgram(kernels).check();
  test_functions(kernels);
  test_activations(kernels);
  test_dropout_and_corners(kernels);
}

void test_long_sums(const Kernels& kernels) {
  const Floats x(6'000'000, 0.1f);
  for (const Index columns : {1, 2, 3, 100}) {
    const Index rows = x.size() / columns;
    Floats sums = unwritten(columns);
    const Pointwise p({{load}, {.opcode = sum, .a = 0, .operand = 1}}, Indices{rows, columns},
                      Indices{columns, 1, 0, 1}, Indices(2));
    kernels.pointwise(p, std::vector{at(x), at(sums)});
    for (const float found : sums) require(std::abs(found / (0.1 * rows) - 1) < 3e-6, "a long sum");
  }
}

}  // namespace fulltilt
