# Finds what the build needs of the system, and names all that is missing in one message.

include(CheckLanguage)
if(NOT DEFINED ENV{CC}) # which may have arguments that the check would lose
  check_language(C)
endif()
if(CMAKE_C_COMPILER OR DEFINED ENV{CC})
  enable_language(C)
else()
  unset(CMAKE_C_COMPILER CACHE) # so that the next run looks again
endif()

find_package(PkgConfig QUIET)
set(missing_things "")
set(missing_packages "")

macro(require found thing debian_package)
  if(NOT ${found})
    list(APPEND missing_things ${thing})
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

# Gives the target PkgConfig::${name}.
macro(require_library name module debian_package)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET GLOBAL ${module})
  endif()
  require(${name}_FOUND ${module} ${debian_package})
endmacro()

require(CMAKE_C_COMPILER "a C compiler" build-essential)
if(ATTND_CUDA AND NOT DEFINED ENV{NVCC_CCBIN})
  find_program(NVCC_HOST_COMPILER NAMES g++ c++)
  require(NVCC_HOST_COMPILER "a C++ compiler for nvcc" build-essential)
endif()
if(ATTND_PYTHON)
  find_package(Python3 3.10 QUIET COMPONENTS Interpreter Development.Module)
  require(Python3_FOUND Python.h python3-dev)
endif()
require(PKG_CONFIG_FOUND pkg-config pkg-config)
find_file(XXHASH_HEADER xxhash.h) # its code is inlined, so there is nothing to link
require(XXHASH_HEADER xxhash.h libxxhash-dev)
if(NOT ATTND_ENGINE_ONLY)
  find_program(PROTOC_C protoc-c)
  require(PROTOC_C protoc-c protobuf-c-compiler)
  require_library(protobuf_c libprotobuf-c>=1.3 libprotobuf-c-dev)
  require_library(openssl openssl>=3.0 libssl-dev)
  require_library(libuv libuv>=1.40 libuv1-dev)
  require_library(microhttpd libmicrohttpd>=0.9.71 libmicrohttpd-dev)
endif()

if(missing_things)
  list(REMOVE_DUPLICATES missing_packages)
  list(JOIN missing_things ", " things)
  list(JOIN missing_packages " " packages)
  message(FATAL_ERROR "Building attnd needs ${things}. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${packages}")
endif()
