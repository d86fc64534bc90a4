// Runs blocks on one core. Each thread of a block is a fiber, which runs until it has to wait for others.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "../abi.h"
#include "checker.h"
#include "stack.h"

namespace fulltilt {

class Core final : public Block {
 public:
  Fault fault;

  // That of the calling thread.
  static Core& own() {
    struct Owner {
      Core* core = new Core;
      ~Owner() { delete core; }
    };
    static thread_local Owner owner;
    return *owner.core;
  }

  // False if it has no room for the stacks. A helper leaves some: each takes two of Linux's 65,530 mappings.
  bool prepare(const Kernel& kernel, const Launch& launch, Checker* checker, bool is_helper) {
    kernel_ = &kernel;
    checker_ = checker;
    size = launch.block;
    grid = launch.grid;
    arguments = checker ? checker->arguments() : launch.arguments();
    threads_ = kernel.run_blocks ? 1 : size.x * size.y * size.z;
    if (is_helper && threads_ > 1 && stack_count_ < threads_ && Stack::count > 16 * 1024) return false;
    for (; stack_count_ < threads_; ++stack_count_) {
      if (!stacks_[stack_count_].allocate(stack_count_)) return false;
    }
    for (unsigned i = 0; i < threads_; ++i) fibers_[i].index = {i % size.x, i / size.x % size.y, i / size.x / size.y};
    return true;
  }

  // False after a fault.
  bool run(uint64_t first, uint64_t count) {
    index = {unsigned(first % grid.x), unsigned(first / grid.x % grid.y), unsigned(first / grid.x / grid.y)};
    failed_ = false;
    if (kernel_->run_blocks) {
      blocks_left_ = count;
      current = &fibers_[0];
      fulltilt_swap(&home_.context, stacks_[0].context(run_loops));
      return !failed_;
    }
    for (; count > 0 && !failed_; --count, advance(1)) run_fibers();
    return !failed_;
  }

  Thread* wait_for_block(bool vote, Site site) override {
    if (arrived++ == 0) {
      barrier = site;
    } else if (site.line != barrier.line) {
      fail_at_two_barriers(site);
    }
    yes_votes += vote;
    at_barrier.push(current);
    if (arrived == alive_) open_barrier();
    return next();
  }

  Thread* wait_for_warp(WarpOperation operation, unsigned mask, uint64_t value, unsigned source, Site site) override {
    const unsigned number = current - fibers_, lane = number % kWarpSize;
    Warp& warp = warps_[number / kWarpSize];
    requests_[number] = {operation, mask, source, value, site};
    if (!(mask >> lane & 1)) fail(site, "called a warp function with a mask that leaves out its own lane");
    warp.waiting |= 1u << lane;
    if (operation != WarpOperation::kConverge) try_to_complete(number - lane, mask);
    return next();
  }

  Thread* wait_for_tile(unsigned size, Site site) override {
    const unsigned number = current - fibers_;
    Tile& tile = tile_of(number, size);
    tile.waiting.push(current);
    tile.site = site;
    ++tile.arrived;
    ++waiting_for_tiles_;
    try_to_open_tile(number, size);
    return next();
  }

  void check_access(uintptr_t address, size_t bytes, bool is_write) override {
    if (bytes == 0 || address - stack().bottom() < Stack::kBytes || checker_->allows(address, bytes, is_write)) return;
    char message[sizeof fault.message];
    checker_->describe(address, bytes, is_write, message, sizeof message);
    fail({}, message);
  }

  void check_stack() override {
    if (reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - stack().bottom() < Stack::kBytes / 4) {
      fail({}, "ran out of stack, through deep recursion or large local arrays");
    }
  }

  [[noreturn]] void fail(Site site, const char* message) override {
    fault = {site, current->index, index, {}};
    snprintf(fault.message, sizeof fault.message, "%s", message);
    failed_ = true;
    leave(&home_);
  }

 private:
  struct Warp {
    unsigned alive, waiting;  // a bit for each lane
  };

  struct Tile {
    Queue waiting;
    unsigned arrived;
    Site site;
  };

  struct Request {
    WarpOperation operation;
    unsigned mask, source;
    uint64_t value;
    Site site;
  };

  const Stack& stack() const { return stacks_[current - fibers_]; }

  void advance(unsigned columns) {
    if ((index.x += columns) < grid.x) return;
    index.x = 0;
    if (++index.y < grid.y) return;
    index.y = 0;
    ++index.z;
  }

  [[noreturn]] void leave(Thread* to) {
    void* abandoned;
    fulltilt_swap(&abandoned, to->context);
    __builtin_unreachable();
  }

  // Even plain loops run on a fiber, so that a fault can abandon them.
  static void run_loops() {
    Core& core = own();
    while (core.blocks_left_ > 0) {
      const unsigned in_row = core.grid.x - core.index.x;
      const unsigned count = core.blocks_left_ < in_row ? core.blocks_left_ : in_row;
      core.kernel_->run_blocks(&core, count);
      core.blocks_left_ -= count;
      core.advance(count);
    }
    core.leave(&core.home_);
  }

  static void run_thread() {
    Core& core = own();
    core.kernel_->run_thread(&core);
    core.leave(core.retire());
  }

  void run_fibers() {
    if (checker_) checker_->spoil_shared_memory();
    ready = at_barrier = {};
    alive_ = threads_;
    arrived = yes_votes = 0;
    if (waiting_for_tiles_ > 0) {  // a fault left them there
      for (Tile& tile : tiles_) tile = {};
      waiting_for_tiles_ = 0;
    }
    for (unsigned i = 0; i < threads_; ++i) {
      fibers_[i].context = stacks_[i].context(run_thread);
      ready.push(&fibers_[i]);
    }
    for (unsigned i = 0; i < threads_; i += kWarpSize) {
      warps_[i / kWarpSize] = {threads_ - i < kWarpSize ? (1u << (threads_ - i)) - 1 : ~0u, 0};
    }
    fulltilt_swap(&home_.context, next()->context);
  }

  Thread* next() {
    if (ready.first == nullptr) break_standstill();
    Thread* fiber = ready.first;
    ready.first = fiber->behind;
    return current = fiber;
  }

  // Nobody waits for a thread that has returned.
  Thread* retire() {
    if (--alive_ == 0) return &home_;
    const unsigned number = current - fibers_, lane = number % kWarpSize, base = number - lane;
    Warp& warp = warps_[number / kWarpSize];
    warp.alive &= ~(1u << lane);
    for (unsigned rest = warp.waiting; rest != 0; rest &= (rest - 1) & warp.waiting) {
      const Request& request = requests_[base + __builtin_ctz(rest)];
      if (request.operation != WarpOperation::kConverge) try_to_complete(base, request.mask);
    }
    for (unsigned size = 2 * kWarpSize; waiting_for_tiles_ > 0 && size <= threads_; size *= 2) {
      try_to_open_tile(number, size);
    }
    if (arrived == alive_) open_barrier();
    return next();
  }

  // Tiles of every size are numbered as the nodes of a binary tree.
  Tile& tile_of(unsigned thread, unsigned size) { return tiles_[(kMostThreads + thread) / size]; }

  void try_to_open_tile(unsigned thread, unsigned size) {
    Tile& tile = tile_of(thread, size);
    unsigned alive = 0;
    for (unsigned first = thread & -size, i = first; i < first + size && i < threads_; i += kWarpSize) {
      alive += __builtin_popcount(warps_[i / kWarpSize].alive);
    }
    if (tile.arrived == 0 || tile.arrived < alive) return;
    (ready.first ? ready.last->behind : ready.first) = tile.waiting.first;
    ready.last = tile.waiting.last;
    waiting_for_tiles_ -= tile.arrived;
    tile = {};
  }

  void open_barrier() {
    votes = yes_votes;
    arrived = yes_votes = 0;
    ready = at_barrier;
    at_barrier = {};
  }

  template <class Predicate>
  static unsigned lanes_where(unsigned lanes, Predicate holds) {
    unsigned found = 0;
    for (; lanes != 0; lanes &= lanes - 1) found |= unsigned(holds(__builtin_ctz(lanes))) << __builtin_ctz(lanes);
    return found;
  }

  void try_to_complete(unsigned base, unsigned mask) {
    const Warp& warp = warps_[base / kWarpSize];
    const unsigned lanes = mask & warp.alive;
    if ((lanes & ~warp.waiting) != 0) return;
    const Request* requests = &requests_[base];
    const WarpOperation operation = requests[__builtin_ctz(lanes)].operation;
    const auto agrees = [&](int lane) {
      return requests[lane].operation == operation && (requests[lane].mask & warp.alive) == lanes;
    };
    if (operation != WarpOperation::kConverge && lanes_where(lanes, agrees) == lanes) complete(base, lanes);
  }

  void complete(unsigned base, unsigned lanes) {
    const Request* requests = &requests_[base];
    const unsigned ballot = lanes_where(lanes, [&](int lane) { return requests[lane].value != 0; });
    for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
      const Request& own = requests[__builtin_ctz(rest)];
      Thread& fiber = fibers_[base + __builtin_ctz(rest)];
      if (own.operation == WarpOperation::kShuffle) {
        fiber.result = lanes >> own.source & 1 ? requests[own.source].value : 0;
      } else if (own.operation == WarpOperation::kMatch) {
        fiber.result = lanes_where(lanes, [&](int lane) { return requests[lane].value == own.value; });
      } else {
        fiber.result = ballot;
      }
      ready.push(&fiber);
    }
    warps_[base / kWarpSize].waiting &= ~lanes;
  }

  // With every thread waiting, the lanes that stand at the same __activemask() are all that will come.
  __attribute__((noinline)) void break_standstill() {
    const Request* stuck = nullptr;
    for (unsigned i = 0; i < threads_; ++i) {
      const unsigned lane = i % kWarpSize, base = i - lane, waiting = warps_[i / kWarpSize].waiting;
      if (!(waiting >> lane & 1)) continue;
      if (requests_[i].operation == WarpOperation::kConverge) {
        complete(base, lanes_where(waiting, [&](int other) {
                   const Request& request = requests_[base + other];
                   return request.operation == WarpOperation::kConverge && request.site.line == requests_[i].site.line;
                 }));
      } else if (stuck == nullptr) {
        stuck = &requests_[i];
      }
    }
    if (ready.first != nullptr) return;
    for (const Tile& tile : tiles_) {
      if (tile.arrived == 0) continue;
      current = tile.waiting.last;
      fail(tile.site, "is in a deadlock: it waits for its tile, and some of the tile's threads wait somewhere else");
    }
    current = &fibers_[stuck - requests_];
    char message[200];
    snprintf(message, sizeof message,
             "is in a deadlock: it waits for the lanes in the mask %#010x, and some of them wait somewhere else",
             stuck->mask);
    fail(stuck->site, message);
  }

  [[noreturn]] __attribute__((noinline)) void fail_at_two_barriers(Site site) {
    char message[200];
    snprintf(message, sizeof message,
             "is in a deadlock: it waits at this barrier, and others of its block at the one on line %d", barrier.line);
    fail(site, message);
  }

  const Kernel* kernel_;
  Checker* checker_;
  unsigned threads_, alive_, stack_count_ = 0, waiting_for_tiles_ = 0;
  uint64_t blocks_left_;
  bool failed_;
  Thread home_;
  Thread fibers_[kMostThreads];
  Warp warps_[kMostThreads / kWarpSize];
  Tile tiles_[kMostThreads / kWarpSize] = {};
  Request requests_[kMostThreads];
  Stack stacks_[kMostThreads];
};

}  // namespace fulltilt
