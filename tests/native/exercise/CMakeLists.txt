cmake_minimum_required(VERSION 3.21)
project(exercise LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(Threads REQUIRED)

add_subdirectory(../../../kernels kernels EXCLUDE_FROM_ALL)
add_executable(exercise exercise.cpp)
target_link_libraries(exercise PRIVATE compute Threads::Threads)
