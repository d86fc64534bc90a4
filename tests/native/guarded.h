// Tensors that touch a page which cannot be read, since AddressSanitizer does not see masked loads and stores.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

#include "check.h"

namespace fulltilt {

// The page is after the values or, now and then, before them. The slack at their other end must stay as it is.
template <class Value>
class Guarded : public std::span<Value> {
 public:
  explicit Guarded(const std::vector<Value>& values) {
    const std::size_t page = sysconf(_SC_PAGESIZE), used = values.size() * sizeof(Value);
    const std::size_t slack = page - used % page;
    bytes_ = used + slack + 2 * page;
    start_ = static_cast<char*>(mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    require(start_ != MAP_FAILED && mprotect(start_ + page, used + slack, PROT_READ | PROT_WRITE) == 0, "mapping");
    const bool comes_first = between(0, 3) == 0;
    slack_ = {start_ + page + (comes_first ? used : 0), slack};
    std::ranges::fill(slack_, kFilling);
    std::span<Value>::operator=({reinterpret_cast<Value*>(start_ + page + (comes_first ? 0 : slack)), values.size()});
    std::ranges::copy(values, this->begin());
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    require(std::ranges::count(slack_, kFilling) == std::ssize(slack_), "a write outside a tensor");
    munmap(start_, bytes_);
  }

  std::vector<Value> copy() const { return {this->begin(), this->end()}; }

 private:
  static constexpr char kFilling = static_cast<char>(0xff);  // as floats, NaN

  char* start_;
  std::size_t bytes_;
  std::span<char> slack_;
};

inline bool is_same(double found, double exact) { return found == exact || (std::isnan(found) && std::isnan(exact)); }

}  // namespace fulltilt
