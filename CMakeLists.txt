cmake_minimum_required(VERSION 3.21)
project(fulltilt LANGUAGES CXX)

include(csrc/kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP csrc/bindings.cpp)
fulltilt_link_kernels(_native ${FULLTILT_INSTRUCTION_SETS})
install(TARGETS _native LIBRARY DESTINATION fulltilt)
