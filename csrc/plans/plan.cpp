#include "plans/plan.h"

#include <chrono>

#include "runtime/arena.h"
#include "runtime/platform.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

constexpr Index kCacheLine = 64, kPage = 4096;
constexpr double kCheapestShared = 12e6;  // among threads

// Each block takes the first gap that holds it, so that a small plan keeps reusing what is in the cache.
std::vector<Index> place_blocks(std::span<const Block> blocks, const std::vector<double>& numbers, Index& total) {
  struct Taken {
    Range bytes;
    int last_step;
  };
  std::vector<Taken> taken;
  std::vector<Index> starts;
  starts.reserve(blocks.size());
  for (const Block& block : blocks) {
    std::erase_if(taken, [&](const Taken& each) { return each.last_step < block.first_step; });
    Index size = round_up(static_cast<Index>(numbers[block.bytes_line]), kCacheLine), start = 0;
    // A few spare lines keep blocks of equal size from mapping, element by element, to the same cache set.
    if (size >= kPage) size += 5 * kCacheLine;
    auto next = taken.begin();
    for (; next != taken.end() && next->bytes.begin - start < size; ++next) start = next->bytes.end;
    taken.insert(next, {{start, start + size}, block.last_step});
    starts.push_back(start);
    total = std::max(total, start + size);
  }
  return starts;
}

Pointwise fitted(const PointwiseLines& lines, const std::vector<double>& numbers, std::vector<Index>& sizes) {
  std::vector<Instruction> program = lines.program;
  for (Instruction& instruction : program) {
    for (double* number : {&instruction.first, &instruction.second}) *number = numbers[static_cast<int>(*number)];
  }
  sizes.clear();
  for (const auto* part : {&lines.shape, &lines.strides, &lines.offsets}) {
    for (const int line : *part) sizes.push_back(static_cast<Index>(numbers[line]));
  }
  const std::span<const Index> all = sizes;
  return {std::move(program), all.first(lines.shape.size()), all.subspan(lines.shape.size(), lines.strides.size()),
          all.last(lines.offsets.size())};
}

}  // namespace

Layout::Layout(const Plan& plan, const std::vector<double>& numbers)
    : plan_(plan), is_small_(numbers[plan.cost_line] < kCheapestShared) {
  const std::vector<Index> starts = place_blocks(plan.blocks, numbers, bytes_);
  std::vector<Index> sizes;
  for (const Step& step : plan.steps) {
    for (const auto [place, line] : step.operands) {
      const Index start = place < plan.tensors ? 0 : starts[place - plan.tensors];
      arguments_.push_back({std::min(place, plan.tensors), numbers[line] + static_cast<double>(start)});
    }
    most_arguments_ = std::max(most_arguments_, step.operands.size());
    if (const auto* lines = std::get_if<PointwiseLines>(&step.work))
      programs_.push_back(fitted(*lines, numbers, sizes));
  }
}

void Layout::run(const Run& run, std::span<std::byte* const> tensors, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  const Buffer memory = bytes_ ? allocate_floats(bytes_ / sizeof(float)) : nullptr;
  const auto address_of = [&](const Argument& argument) -> std::byte* {
    if (argument.place < 0) return nullptr;
    std::byte* start =
        argument.place < plan_.tensors ? tensors[argument.place] : reinterpret_cast<std::byte*>(memory.get());
    return start + static_cast<Index>(argument.number);
  };
  std::vector<Word> words(most_arguments_);
  std::vector<std::uintptr_t> addresses(most_arguments_);
  const Argument* argument = arguments_.data();
  const Pointwise* program = programs_.data();
  const auto run_step = [&](const Step& step) {
    const auto started = seconds ? Clock::now() : Clock::time_point{};
    const std::size_t count = step.operands.size();
    if (const auto* kind = std::get_if<const StepKind*>(&step.work)) {
      for (std::size_t i = 0; i < count; ++i) words[i] = {argument[i].number, address_of(argument[i])};
      (*kind)->run(run, words.data());
    } else {
      for (std::size_t i = 0; i < count; ++i) addresses[i] = reinterpret_cast<std::uintptr_t>(address_of(argument[i]));
      run.kernels.pointwise(*program++, std::span(addresses).first(count));
    }
    argument += count;
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - started).count();
  };
  const FlushDenormals flush;
  const OnOneThread alone(is_small_);
  with_team([&] { std::ranges::for_each(plan_.steps, run_step); });
}

}  // namespace fulltilt
