# Functions that every target of the project uses.

function(ulpgate_configure_target target)
  target_compile_features(${target} PUBLIC cxx_std_23)
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-fast-math -Wall -Wextra -Wpedantic -Wshadow
                                           $<$<BOOL:${ULPGATE_WERROR}>:-Werror>)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
endfunction()

# Parsing these takes most of the time of a small source file. Further arguments are further headers.
function(ulpgate_precompile_headers target)
  target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <filesystem> <format> <functional>
                            <map> <memory> <ranges> <set> <variant> <nlohmann/json.hpp> ${ARGN})
endfunction()

# Compiles the sources of each directory as one unit, which instantiates their shared templates once and takes
# under half the time. The CPU kernels and Eigen select instruction sets by file, so they stay separate.
function(ulpgate_group_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ULPGATE_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    cmake_path(GET relative PARENT_PATH directory)
    if(NOT directory MATCHES "^kernels/cpu|/eigen$")
      string(MAKE_C_IDENTIFIER ${directory} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# The system's libstdc++ may be older than the compiler's.
function(ulpgate_link_runtime_statically target)
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
endfunction()

# Makes `#include "NAME.inc"` expand to the contents of the files, as comma-separated string literals.
function(ulpgate_embed_files target name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(literals "")
  set(separator "")
  foreach(path ${ARGN})
    file(READ ${path} contents)
    string(APPEND literals "${separator}R\"embedded(${contents})embedded\"")
    set(separator ",")
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded/${name}.inc CONTENT "@literals@" @ONLY)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/embedded)
  target_compile_options(${target} PRIVATE -Wno-overlength-strings)
endfunction()
