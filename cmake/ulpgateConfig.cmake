include(${CMAKE_CURRENT_LIST_DIR}/UlpgateDependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/ulpgateTargets.cmake)
