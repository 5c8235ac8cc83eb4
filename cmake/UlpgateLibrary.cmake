# The library. tools/layout_test.py enforces which directory may include which.

set(patterns core files reference kernels conformance models reports)
list(TRANSFORM patterns APPEND /*.cpp)
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS ${patterns})
set(test_sources ${library_sources})
set(fuzz_sources ${library_sources})
list(FILTER test_sources INCLUDE REGEX "_test\\.cpp$")
list(FILTER fuzz_sources INCLUDE REGEX "_fuzz\\.cpp$")
list(REMOVE_ITEM library_sources ${test_sources} ${fuzz_sources})
file(GLOB public_headers CONFIGURE_DEPENDS include/ulpgate/*.h)

add_library(ulpgate STATIC ${library_sources})
add_library(ulpgate::ulpgate ALIAS ulpgate)
ulpgate_configure_target(ulpgate)
ulpgate_precompile_headers(ulpgate)
ulpgate_group_sources(ulpgate)
target_sources(ulpgate PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
target_link_libraries(ulpgate PRIVATE Boost::headers Eigen3::Eigen hwy::hwy TBB::tbb PkgConfig::ULPGATE_MPFR
                                      PkgConfig::ULPGATE_XXHASH PkgConfig::ULPGATE_LIBZIP ${CMAKE_DL_LIBS})

file(GLOB digest_files CONFIGURE_DEPENDS golden/digests.json models/*/digests.json)
ulpgate_embed_files(ulpgate digests.json ${digest_files})
foreach(asset page.css page.js)
  ulpgate_embed_files(ulpgate ${asset} ${PROJECT_SOURCE_DIR}/reports/render/${asset})
endforeach()
# NVRTC compiles these when a GPU is first used.
file(GLOB device_headers CONFIGURE_DEPENDS kernels/cuda/device/*.h kernels/bounds.h kernels/functions.h
     kernels/rounding.h include/ulpgate/base.h include/ulpgate/format.h)
ulpgate_embed_files(ulpgate device_headers ${device_headers})
string(REPLACE ${PROJECT_SOURCE_DIR}/ "" names "${device_headers}")
list(TRANSFORM names REPLACE "^include/" "")
list(JOIN names "\",\"" names)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded/device_header_names.inc CONTENT "\"@names@\"" @ONLY)

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded/version.inc CONTENT "\"@PROJECT_VERSION@\"" @ONLY)

# Eigen selects its instructions at compile time. Each variant renames its namespace, so that the linker
# cannot substitute one's code for another's, and is optimized even in a debug build, so that no function
# of the standard library is emitted with instructions that a CPU may lack.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(conformance/interpreters/eigen/avx512.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_OPTIONS "-O2;-mavx512f;-mavx512dq;-mfma")
  set_source_files_properties(conformance/interpreters/eigen/avx2.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_OPTIONS "-O2;-mavx2;-mfma")
endif()
