cmake_minimum_required(VERSION 4.4)
project(ulpgate VERSION 0.1.0 LANGUAGES CXX)

option(ULPGATE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ULPGATE_BENCHMARKS "Build the benchmarks" OFF)
option(ULPGATE_PYTHON "Build the Python package" OFF)
option(ULPGATE_FUZZ "Build the libFuzzer targets; requires Clang" OFF)
option(ULPGATE_UNITY_BUILD "Compile each directory as one unit" ON)
option(ULPGATE_WERROR "Treat compiler warnings as errors" OFF)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "ulpgate requires GCC 16; ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
include(cmake/UlpgateDependencies.cmake)
include(cmake/UlpgateBuild.cmake)
include(cmake/UlpgateLibrary.cmake)

if(ULPGATE_TESTS)
  enable_testing()
  add_subdirectory(examples)
endif()
add_subdirectory(tools)

# A wheel contains only the program and the Python package.
if(NOT SKBUILD)
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(ulpgateConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/ulpgate)
  install(TARGETS ulpgate EXPORT ulpgate FILE_SET HEADERS)
  install(EXPORT ulpgate NAMESPACE ulpgate:: FILE ulpgateTargets.cmake DESTINATION ${package_directory})
  install(FILES cmake/ulpgateConfig.cmake cmake/UlpgateDependencies.cmake
                ${PROJECT_BINARY_DIR}/ulpgateConfigVersion.cmake DESTINATION ${package_directory})
endif()
