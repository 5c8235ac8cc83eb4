find_package(benchmark REQUIRED)

add_executable(ulpgate_bench operators_bench.cpp exact_bench.cpp)
ulpgate_configure_target(ulpgate_bench)
target_link_libraries(ulpgate_bench PRIVATE ulpgate::ulpgate benchmark::benchmark_main)

# Arb is part of FLINT from version 3, and a library of its own before.
find_library(FLINT_LIBRARY flint REQUIRED)
find_library(ARB_LIBRARY NAMES flint-arb arb flint REQUIRED)
target_link_libraries(ulpgate_bench PRIVATE ${ARB_LIBRARY} ${FLINT_LIBRARY})

add_executable(judge_cases judge_cases.cpp)
ulpgate_configure_target(judge_cases)
target_link_libraries(judge_cases PRIVATE ulpgate::ulpgate)

set_target_properties(ulpgate_bench judge_cases PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
