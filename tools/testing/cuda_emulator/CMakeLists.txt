# One library that stands for the CUDA driver, NVRTC and cuBLAS, when LD_LIBRARY_PATH has its directory.
find_package(Boost REQUIRED CONFIG COMPONENTS context)

set(directory ${PROJECT_BINARY_DIR}/cuda_emulator)
add_library(cuda_emulator MODULE driver.cpp memory.cpp threads.cpp)
ulpgate_configure_target(cuda_emulator)
ulpgate_link_runtime_statically(cuda_emulator)
target_include_directories(cuda_emulator PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(cuda_emulator PRIVATE -O2 -fno-semantic-interposition)
target_link_libraries(cuda_emulator PRIVATE Boost::context)
set_target_properties(cuda_emulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${directory}
                      UNITY_BUILD ON)
file(MAKE_DIRECTORY ${directory})
foreach(name libnvrtc.so.13 libcublas.so.13)
  file(CREATE_LINK libcuda.so.1 ${directory}/${name} SYMBOLIC)
endforeach()
