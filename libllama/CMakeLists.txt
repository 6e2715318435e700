# Builds the pinned llama.cpp as one library, and installs it with llama-cpp-python's bindings.
#
# It is a private copy: it has no soname and binds to its own symbols. So a process can use Paceline
# beside any version of llama-cpp-python.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m scripts.llama_source
                WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE llama_source
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(SET sdist NORMALIZE "${llama_source}/../..")

# These defaults come before llama.cpp's own, and CMAKE_ARGS can change them.
option(GGML_RPC "Build the RPC back end" ON)
option(GGML_BLAS "Use BLAS, whose results depend on the batch" OFF)
option(GGML_ACCELERATE "Use Apple's vector routines, whose results may depend on the batch" OFF)
option(LLAMA_ALL_WARNINGS "Enable llama.cpp's compiler warnings" OFF)
if(APPLE)
    option(GGML_OPENMP "Use OpenMP, which on a Mac would tie the build to Homebrew" OFF)
endif()
if(NOT GGML_NATIVE AND required_set STREQUAL "avx2")
    # ggml would drop these from a reproducible build, one with SOURCE_DATE_EPOCH.
    foreach(feature SSE42 AVX AVX2 BMI2 FMA F16C)
        option(GGML_${feature} "Compile ggml for ${feature}" ON)
    endforeach()
endif()
# The source is no git repository, and llama.cpp would take its commit from one around it.
set(CMAKE_DISABLE_FIND_PACKAGE_Git ON)
set(GIT_EXECUTABLE OFF)
set(GIT_EXE OFF)
set(BUILD_SHARED_LIBS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(LLAMA_BUILD_MTMD ON)
set(MTMD_VIDEO OFF CACHE BOOL "Decode video with ffmpeg")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-gnu-unique>)
    add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-fno-semantic-interposition>)
endif()
add_subdirectory(${llama_source} llama.cpp EXCLUDE_FROM_ALL)

# Most of llama and mtmd loads models and builds graphs, which -O1 compiles in less time and runs as
# fast. These files loop over tokens, KV cells or pixels.
set(hot_llama llama-batch llama-context llama-graph llama-kv-cache llama-sampler llama-vocab unicode)
set(hot_mtmd mtmd-audio mtmd-image)
list(TRANSFORM hot_llama REPLACE ".+" "${llama_source}/src/\\0.cpp")
list(TRANSFORM hot_mtmd REPLACE ".+" "${llama_source}/tools/mtmd/\\0.cpp")
foreach(target llama mtmd)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
    set_source_files_properties(${hot_${target}} TARGET_DIRECTORY ${target}
                                PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endforeach()

# Our one addition to the library is compiled against llama.cpp's internal headers.
add_library(libllama MODULE kv_range.cpp)
target_compile_features(libllama PRIVATE cxx_std_17)
target_compile_options(libllama PRIVATE -fno-access-control)
target_include_directories(libllama PRIVATE ${llama_source}/src)
target_link_libraries(libllama PRIVATE mtmd llama)
# Python calls functions that nothing in the library refers to.
list(JOIN GGML_AVAILABLE_BACKENDS , backends)
set_target_properties(libllama PROPERTIES PREFIX ""
                      LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,mtmd,llama,ggml,ggml-base,${backends}")
# A GPU's toolkit may be where the loader does not look. A wheel must not name this machine's paths.
set_target_properties(libllama PROPERTIES INSTALL_RPATH_USE_LINK_PATH ${GGML_NATIVE})
if(NOT APPLE)
    target_link_options(libllama PRIVATE LINKER:-Bsymbolic-functions)
endif()
install(TARGETS libllama LIBRARY DESTINATION paceline_libs/lib COMPONENT libllama)

# The low-level bindings, changed to import each other and to load the library above.
set(package ${CMAKE_CURRENT_BINARY_DIR}/paceline_libs)
foreach(module _ctypes_extensions llama_cpp mtmd_cpp)
    file(READ ${sdist}/llama_cpp/${module}.py text)
    string(REGEX REPLACE "(from|import) llama_cpp\\." "\\1 paceline_libs." text "${text}")
    string(REGEX REPLACE "os.environ.get\\(\"(LLAMA_CPP_LIB_PATH|MTMD_CPP_LIB)\"\\)" None text "${text}")
    string(REPLACE "_libmtmd_base_name = \"mtmd\"" "_libmtmd_base_name = \"llama\"" text "${text}")
    file(WRITE ${package}/${module}.py "${text}")
endforeach()
install(DIRECTORY ${package} DESTINATION . COMPONENT libllama)

file(READ requirements.txt pin)
string(REGEX MATCH "llama-cpp-python==([0-9.]+)" pin "${pin}")
set(version ${CMAKE_MATCH_1})
string(REPLACE _ - required_set ${required_set})
# This file names one of the kernels' variants, so it is not cached with libllama.
configure_file(__init__.py.in __init__.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/__init__.py DESTINATION paceline_libs COMPONENT kernels)

set(licenses DESTINATION paceline_libs/licenses COMPONENT libllama)
install(FILES ${sdist}/LICENSE.md RENAME LICENSE-llama-cpp-python ${licenses})
install(FILES ${llama_source}/LICENSE RENAME LICENSE-llama.cpp ${licenses})
install(DIRECTORY ${llama_source}/licenses/ ${licenses})
install(DIRECTORY ${llama_source}/vendor/hash ${licenses} FILES_MATCHING PATTERN LICENSE*)
