# attnd._native.binding. It uses Python's stable ABI, so one build serves every Python from 3.10.
add_library(binding MODULE checksum.c eager.c module.c request.c tensors.c)
target_compile_definitions(binding PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(binding PRIVATE libattnd Python3::Module)
set_target_properties(binding PROPERTIES PREFIX "" SUFFIX .abi3.so INSTALL_RPATH $ORIGIN)
if(SKBUILD)
  install(TARGETS binding DESTINATION attnd/_native)
else() # for a package that links to an installed libattnd, as the worker image's does
  install(TARGETS binding DESTINATION . COMPONENT binding EXCLUDE_FROM_ALL)
endif()
