// The memory that a checked launch may touch.
//
// The kernel gets a copy of each array, in the middle of a vast range of unused addresses. So a stray address tells
// which array it came from, however far off it is, and a launch that fails has changed nothing.
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

#include "../abi.h"

namespace fulltilt {

class Checker {
 public:
  Checker(const Kernel& kernel, const Launch& launch)
      : kernel_(kernel), launch_(launch), arguments_(launch.arguments(), launch.arguments() + kernel.parameter_count) {
    for (int i = 0; i < kernel.parameter_count; ++i) {
      if (kernel.parameters[i].is_pointer) arrays_.push_back({&kernel.parameters[i], &arguments_[i], arguments_[i]});
    }
    Dl_info library;
    dladdr(&kernel, &library);
    library_begin_ = library_end_ = number(library.dli_fbase);
  }

  Checker(const Checker&) = delete;
  ~Checker() {
    for (const Array& array : arrays_) {
      if (array.owns_range) munmap(array.range, array.range_bytes);
    }
  }

  const Argument* arguments() const { return arguments_.data(); }

  bool copy_in() {
    for (Array& array : arrays_) {
      if (array.range == nullptr && !place(array)) return false;
    }
    return true;
  }

  void copy_out() const {
    for (const Array& array : arrays_) {
      if (!array.parameter->is_const && array.bytes() > 0) memcpy(array.begin(), array.copy(), array.bytes());
    }
  }

  // A value that is read before it is written shows as NaN or -1.
  void spoil_shared_memory() const {
    for (auto* shared = *kernel_.checked_shared; shared; shared = shared->next) {
      memset(shared->address, 0xff, bytes_of(*shared));
    }
  }

  bool allows(uintptr_t address, size_t bytes, bool is_write) {
    for (const Array& array : arrays_) {
      if (within(address, bytes, array.copy(), array.bytes()) && !(is_write && array.parameter->is_const)) return true;
    }
    for (auto* shared = *kernel_.checked_shared; shared; shared = shared->next) {
      if (within(address, bytes, shared->address, bytes_of(*shared))) return true;
    }
    return shared_near(address) == nullptr && is_in_library(address) && is_in_library(address + bytes - 1);
  }

  void describe(uintptr_t address, size_t bytes, bool is_write, char* text, size_t room) const {
    const char* verb = is_write ? "wrote" : "read";
    if (const SharedVariable* shared = shared_near(address)) {
      const long long offset = first_outside(address, shared->address, bytes_of(*shared));
      if (shared->name == nullptr) {
        snprintf(text, room, "%s out of bounds at byte %lld of the dynamic shared memory, with shared_bytes=%u", verb,
                 offset, launch_.shared_bytes);
      } else {
        snprintf(text, room, "%s out of bounds at %s[%lld], and the __shared__ `%s` has %zu elements", verb,
                 shared->name, index(offset, shared->element_bytes), shared->name,
                 shared->bytes / shared->element_bytes);
      }
    } else if (const Array* array = array_near(address, is_write)) {
      const char* name = array->parameter->name;
      const size_t element = array->parameter->bytes > 0 ? array->parameter->bytes : 1;
      if (within(address, bytes, array->copy(), array->bytes())) {
        snprintf(text, room, "wrote to %s[%lld], and `%s` is const", name,
                 index(address - number(array->copy()), element), name);
      } else {
        const long long at = index(first_outside(address, array->copy(), array->bytes()), element);
        if (array->begin() == nullptr) {
          snprintf(text, room, "%s %s[%lld], and `%s` is a null pointer", verb, name, at, name);
        } else {
          snprintf(text, room, "%s out of bounds at %s[%lld], and `%s` has %zu elements", verb, name, at, name,
                   array->bytes() / element);
        }
      }
    } else {
      snprintf(text, room, "%s out of bounds at address %#zx, %s", verb, size_t(address),
               address < kNullRange ? "through a null pointer" : "far from every argument");
    }
  }

 private:
  static constexpr size_t kWidestMargin = size_t(1) << 37;  // any 32-bit index, of the widest element
  static constexpr size_t kNullRange = size_t(1) << 32;

  struct Array {
    const Parameter* parameter;
    Argument* passed;
    Argument original;
    char* range = nullptr;
    size_t range_bytes = 0;
    bool owns_range = false;

    char* begin() const { return original.array.address; }
    char* end() const { return begin() + bytes(); }
    size_t bytes() const { return original.array.bytes; }
    char* copy() const { return passed->array.address; }
  };

  static uintptr_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  static bool within(uintptr_t address, size_t bytes, const char* begin, size_t length) {
    return bytes <= length && address - number(begin) <= length - bytes;
  }

  static long long first_outside(uintptr_t address, const char* begin, size_t length) {
    return address - number(begin) < length ? length : address - number(begin);
  }

  static long long index(long long offset, long long element) {
    return offset >= 0 ? offset / element : -((element - 1 - offset) / element);
  }

  size_t bytes_of(const SharedVariable& shared) const { return shared.name ? shared.bytes : launch_.shared_bytes; }

  // Arrays that overlap are copied as one, so that they still do.
  bool place(Array& first) {
    if (first.begin() == nullptr) return true;
    char *begin = first.begin(), *end = first.end();
    const auto overlaps = [&](const Array& array) {
      return &array == &first || (array.bytes() > 0 && array.begin() < end && begin < array.end());
    };
    for (size_t pass = 0; pass < arrays_.size(); ++pass) {
      for (const Array& array : arrays_) {
        if (!overlaps(array)) continue;
        if (array.begin() < begin) begin = array.begin();
        if (array.end() > end) end = array.end();
      }
    }
    const size_t page = getpagesize(), lead = number(begin) % page, used = (lead + (end - begin)) / page * page + page;
    for (size_t margin = kWidestMargin; margin >= page; margin /= 8) {  // the address space may be limited
      void* range = mmap(nullptr, used + 2 * margin, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
      if (range == MAP_FAILED) continue;
      char* copy = static_cast<char*>(range) + margin + lead;
      first.owns_range = true;
      for (Array& array : arrays_) {
        if (!overlaps(array)) continue;
        array.range = static_cast<char*>(range);
        array.range_bytes = used + 2 * margin;
        array.passed->array.address = copy + (array.begin() - begin);
      }
      if (mprotect(copy - lead, used, PROT_READ | PROT_WRITE) != 0) return false;
      memcpy(copy, begin, end - begin);
      return true;
    }
    return false;
  }

  const Array* array_near(uintptr_t address, bool is_write) const {
    const Array *found = nullptr, *null = nullptr;
    int nulls = 0;
    for (const Array& array : arrays_) {
      if (is_write && array.parameter->is_const && found) continue;
      if (within(address, 1, array.range, array.range_bytes)) found = &array;
      if (array.begin() == nullptr) null = &array, ++nulls;
    }
    return found == nullptr && nulls == 1 && address < kNullRange ? null : found;
  }

  const SharedVariable* shared_near(uintptr_t address) const {
    for (auto* shared = *kernel_.checked_shared; shared; shared = shared->next) {
      const uintptr_t offset = address - number(shared->address) + kSharedMargin;
      if (offset < shared->bytes + 2 * kSharedMargin) return shared;
      // `threadIdx.x - 1` is unsigned, and wraps round.
      if (offset - (shared->element_bytes << 32) < kSharedMargin) return shared;
      for (size_t element = 2; shared->name == nullptr && element <= 16; element *= 2) {
        if (offset - (element << 32) < kSharedMargin) return shared;
      }
    }
    return nullptr;
  }

  // That is where literals and `__device__` and `__constant__` variables are.
  bool is_in_library(uintptr_t address) {
    if (address < library_begin_) return false;
    if (address <= library_end_) return true;
    Dl_info library;
    if (!dladdr(reinterpret_cast<void*>(address), &library) || number(library.dli_fbase) != library_begin_)
      return false;
    library_end_ = address;
    return true;
  }

  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<Argument> arguments_;
  std::vector<Array> arrays_;
  uintptr_t library_begin_, library_end_;
};

}  // namespace fulltilt
