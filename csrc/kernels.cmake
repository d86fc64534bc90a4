# Compiles the kernels once per instruction set. The extension and the native tests share this file.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(FULLTILT_SOURCE ${CMAKE_CURRENT_LIST_DIR})
set(FULLTILT_FLAGS_avx2 -mavx2 -mfma)
set(FULLTILT_FLAGS_avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw)
set(FULLTILT_FLAGS_portable16 -Wno-psabi)

# From the plainest to the most demanding. The linker keeps the first copy of an inline function that several of them
# share, so in this order no code calls a copy with instructions that its processor may lack.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(FULLTILT_BEST avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(FULLTILT_BEST neon)
endif()
set(FULLTILT_INSTRUCTION_SETS portable ${FULLTILT_BEST} CACHE STRING "The builds of the kernels, plainest first")

function(fulltilt_link_kernels target)
  file(GLOB runtime CONFIGURE_DEPENDS ${FULLTILT_SOURCE}/runtime/*.cpp)
  file(GLOB kernels CONFIGURE_DEPENDS ${FULLTILT_SOURCE}/kernels/*.cpp)
  target_sources(${target} PRIVATE ${runtime})
  target_include_directories(${target} PRIVATE ${FULLTILT_SOURCE})
  foreach(isa ${ARGN})
    add_library(${isa} OBJECT ${kernels})
    target_include_directories(${isa} PRIVATE ${FULLTILT_SOURCE})
    target_compile_definitions(${isa} PRIVATE FULLTILT_ISA=${isa} FULLTILT_IS_${isa})
    # GCC would otherwise turn short copy loops into calls to memcpy and memset.
    target_compile_options(${isa} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${FULLTILT_FLAGS_${isa}}
                                          $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
    target_link_libraries(${target} PRIVATE ${isa})
    target_compile_definitions(${target} PRIVATE FULLTILT_HAS_${isa})
  endforeach()
endfunction()
