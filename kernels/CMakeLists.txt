# Builds libpaceline_kernels, with a variant of the kernels for each instruction set.
cmake_minimum_required(VERSION 3.21)
project(paceline_kernels LANGUAGES CXX)
include(CheckCXXCompilerFlag)

set(PACELINE_SIMDE "" CACHE PATH "Emulate the x86 instruction sets with the SIMDe headers found here")
set(PACELINE_SETS "" CACHE STRING "The instruction sets to compile, if not all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Every variant must give the same bits, so only an explicit `fma` may fuse a multiply and an add.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These passes reorder a tile's sums so that its accumulators no longer fit in registers.
    add_compile_options(-fno-tree-reassoc -fno-tree-ter -fno-tree-pre)
    # Without this, the code around a tile's loop can fill it with copies between registers.
    add_compile_options(-fira-region=all)
endif()
if(PACELINE_SIMDE)
    add_compile_definitions(PACELINE_EMULATED)
endif()

# The code that runs without ggml, which tests/native/exercise links too.
add_library(compute STATIC attention.cpp delta_net.cpp dispatch.cpp matmul.cpp ngram.cpp panels.cpp
                           repack.cpp sampler.cpp shortlist.cpp)
target_include_directories(compute PUBLIC .)

# Compiles variant.cpp for one instruction set, given its header in isa/ and its compiler flags.
function(add_variant name header)
    if(PACELINE_SETS AND NOT name IN_LIST PACELINE_SETS)
        return()
    endif()
    add_library(${name} OBJECT variant.cpp)
    target_compile_definitions(${name} PRIVATE VARIANT=${name} VARIANT_HEADER="isa/${header}")
    if(name MATCHES vnni)
        target_compile_definitions(${name} PRIVATE PACELINE_VNNI)
    endif()
    if(PACELINE_SIMDE)
        target_compile_options(${name} PRIVATE -O1)
        target_include_directories(${name} SYSTEM PRIVATE ${PACELINE_SIMDE})
    else()
        target_compile_options(${name} PRIVATE ${ARGN})
    endif()
    target_sources(compute PRIVATE $<TARGET_OBJECTS:${name}>)
    target_compile_definitions(compute PRIVATE HAS_${name})
endfunction()

add_variant(portable portable.h)
if(PACELINE_SIMDE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2_flags -mavx2 -mfma -mf16c -mbmi)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_variant(avx2 avx2.h ${avx2_flags})
    add_variant(avx512 avx512.h ${avx512_flags})
    add_variant(avx512_vnni avx512.h ${avx512_flags} -mavx512vnni)
    check_cxx_compiler_flag(-mavxvnni knows_avx_vnni)
    if(PACELINE_SIMDE OR knows_avx_vnni)
        add_variant(avx_vnni avx2.h ${avx2_flags} -mavxvnni)
    endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_variant(neon neon.h -march=armv8.2-a+dotprod)
endif()

add_library(paceline_kernels SHARED api.cpp delta_net_graph.cpp ggml_abi.cpp hook.cpp
                                    lazy_buffers.cpp lora.cpp mapping_guard.cpp
                                    matmul_generic.cpp recurrent.cpp rowwise.cpp)
target_link_libraries(paceline_kernels PRIVATE compute)
