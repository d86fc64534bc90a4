#include "runtime/instruction_sets.h"

#include "runtime/platform.h"

namespace fulltilt {

// clang-format off
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }
namespace portable16 { extern const Kernels kernels; }
// clang-format on

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef FULLTILT_HAS_avx512
  if (has_avx512()) usable.push_back(&avx512::kernels);
#endif
#ifdef FULLTILT_HAS_avx2
  if (has_avx2()) usable.push_back(&avx2::kernels);
#endif
#ifdef FULLTILT_HAS_neon
  usable.push_back(&neon::kernels);
#endif
#ifdef FULLTILT_HAS_portable
  usable.push_back(&portable::kernels);
#endif
#ifdef FULLTILT_HAS_portable16
  usable.push_back(&portable16::kernels);
#endif
  return usable;
}

}  // namespace fulltilt
