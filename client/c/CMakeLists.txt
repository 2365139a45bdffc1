# The same objects make libattnd.so and go into the attnd command, for `attnd status`.
file(GLOB sources CONFIGURE_DEPENDS *.c local/*.c mapped/*.c remote/*.c)
add_library(client OBJECT ${sources} memory/heap.c memory/region_memory.c memory/tensor.c
  $<IF:$<BOOL:${ATTND_CUDA}>,memory/gpu.c,memory/gpu_absent.c>)
target_include_directories(client PUBLIC include)
file(RELATIVE_PATH bin_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
set_source_files_properties(local/gpu_check.c PROPERTIES
  COMPILE_DEFINITIONS ATTND_BIN_FROM_LIB="${bin_from_lib}")
target_link_libraries(client PUBLIC attn proto)

add_library(libattnd SHARED)
target_link_libraries(libattnd PRIVATE client)
# The wheel links OpenSSL statically, and the process may have another one.
target_link_options(libattnd PRIVATE LINKER:--exclude-libs,ALL)
target_include_directories(libattnd INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(libattnd PROPERTIES OUTPUT_NAME attnd EXPORT_NAME attnd)
if(NOT SKBUILD) # a wheel holds no symbolic links
  set_target_properties(libattnd PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
