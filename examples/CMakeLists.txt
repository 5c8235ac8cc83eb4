# Also a project of its own, against an installed ulpgate:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 4.4)
project(ulpgate_examples LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT TARGET ulpgate::ulpgate)
  find_package(ulpgate REQUIRED)
endif()
find_package(GTest REQUIRED)

add_executable(kernel_test kernel_test.cpp)
target_link_libraries(kernel_test PRIVATE ulpgate::ulpgate GTest::gtest_main)

find_package(nlohmann_json REQUIRED)
add_executable(small_engine small_engine.cpp)
target_compile_features(small_engine PRIVATE cxx_std_23)
target_link_libraries(small_engine PRIVATE nlohmann_json::nlohmann_json)
target_link_options(small_engine PRIVATE -static-libstdc++)

enable_testing()
add_test(NAME example_kernel_test COMMAND kernel_test)
