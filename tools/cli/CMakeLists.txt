find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(ulpgate_cli ${sources})
ulpgate_configure_target(ulpgate_cli)
ulpgate_group_sources(ulpgate_cli)
ulpgate_precompile_headers(ulpgate_cli)
ulpgate_link_runtime_statically(ulpgate_cli)
# Parsing arguments is not worth the optimizer's time.
target_compile_options(ulpgate_cli PRIVATE -O1)
target_link_libraries(ulpgate_cli PRIVATE ulpgate::ulpgate CLI11::CLI11)
set_target_properties(ulpgate_cli PROPERTIES OUTPUT_NAME ulpgate RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SKBUILD)
  install(TARGETS ulpgate_cli DESTINATION ulpgate)
else()
  install(TARGETS ulpgate_cli)
endif()
