# Builds paceline_libs, the Python package that holds Paceline's compiled parts: libllama with
# llama-cpp-python's bindings (libllama/), and our kernels (kernels/).
cmake_minimum_required(VERSION 3.24)
project(paceline LANGUAGES NONE)

set(PACELINE_PREBUILT "" CACHE PATH "A finished paceline_libs to package, in place of compiling")
set(PACELINE_KERNELS "" CACHE STRING
    "The kernels to compile: fastest or supported (on this CPU), or all")
option(GGML_NATIVE "Compile for this CPU only" ON)

# ./dev keeps its build in the virtual environment, so that adding an extra compiles nothing.
cmake_path(SET from_dev NORMALIZE "${Python_EXECUTABLE}/../../share/paceline_libs")
if(NOT PACELINE_PREBUILT AND SKBUILD_STATE STREQUAL "editable" AND EXISTS "${from_dev}")
    set(PACELINE_PREBUILT "${from_dev}")
endif()
if(PACELINE_PREBUILT)
    install(DIRECTORY "${PACELINE_PREBUILT}/" DESTINATION paceline_libs)
    return()
endif()

enable_language(C CXX)
include(kernels/host_sets.cmake)

# ggml is compiled for one instruction set, which Paceline checks for before it loads libllama.
if(GGML_NATIVE)
    find_host_sets(host_sets)
    list(GET host_sets 0 required_set)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(required_set avx2)
else()
    set(required_set portable)
endif()

if(NOT PACELINE_KERNELS MATCHES "^(fastest|supported|all|)$")
    message(FATAL_ERROR "PACELINE_KERNELS must be fastest, supported or all.")
elseif(PACELINE_KERNELS STREQUAL "all" OR NOT GGML_NATIVE)
    set(PACELINE_SETS "")
elseif(PACELINE_KERNELS STREQUAL "supported")
    set(PACELINE_SETS ${host_sets})
else()
    set(PACELINE_SETS ${required_set})
endif()

add_subdirectory(kernels)
add_subdirectory(libllama)
install(TARGETS paceline_kernels LIBRARY DESTINATION paceline_libs/lib COMPONENT kernels)
