if(SKBUILD)
  # The Python package carries its own daemon and library, and puts the command on the PATH.
  install(TARGETS attnd libattnd DESTINATION attnd/_native)
  install(TARGETS attnd DESTINATION ${SKBUILD_SCRIPTS_DIR})
  return()
endif()

install(TARGETS attnd)
install(TARGETS libattnd EXPORT attnd)
install(FILES client/c/include/attnd.h TYPE INCLUDE)
install(FILES proto/attnd.proto DESTINATION ${CMAKE_INSTALL_DATADIR}/attnd)

# find_package(attnd) gives the target attnd::attnd.
include(CMakePackageConfigHelpers)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
install(EXPORT attnd NAMESPACE attnd:: FILE attnd-config.cmake DESTINATION ${config_folder})
write_basic_package_version_file(attnd-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnd-config-version.cmake DESTINATION ${config_folder})

# Its paths are relative to itself, so that it stays right under `cmake --install --prefix`.
file(RELATIVE_PATH include_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/attnd.pc.in attnd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/attnd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
