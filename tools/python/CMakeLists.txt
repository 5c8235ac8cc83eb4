find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 REQUIRED CONFIG)
find_path(ULPGATE_DLPACK_DIRECTORY dlpack/dlpack.h REQUIRED)

pybind11_add_module(ulpgate_python NO_EXTRAS binding.cpp formula_binding.cpp operator_binding.cpp)
set_target_properties(ulpgate_python PROPERTIES UNITY_BUILD ${ULPGATE_UNITY_BUILD})
ulpgate_configure_target(ulpgate_python)
ulpgate_link_runtime_statically(ulpgate_python)
target_link_libraries(ulpgate_python PRIVATE ulpgate::ulpgate)
target_include_directories(ulpgate_python SYSTEM PRIVATE ${ULPGATE_DLPACK_DIRECTORY})
target_link_options(ulpgate_python PRIVATE -Wl,--exclude-libs,ALL)

# In a build tree, PYTHONPATH=build/python finds the package.
set(package ${PROJECT_BINARY_DIR}/python/ulpgate)
set_target_properties(ulpgate_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ulpgate ulpgate/*.py)
foreach(module ${modules})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ulpgate/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/ulpgate ${package}/ulpgate SYMBOLIC)

if(SKBUILD)
  # Where ulpgate[cuda] puts NVRTC and cuBLAS.
  set_target_properties(ulpgate_cli ulpgate_python PROPERTIES INSTALL_RPATH $ORIGIN/../nvidia/cu13/lib)
  install(TARGETS ulpgate_python DESTINATION ulpgate)
endif()
