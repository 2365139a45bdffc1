# Finds nvcc, and compiles kernels with it. Nothing links against CUDA: the kernels are embedded as
# images, and the driver is loaded at run time.

find_program(ATTND_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(nvcc_advice "install the CUDA toolkit (NVIDIA's package cuda-toolkit), and put nvcc on the "
                "PATH or set CUDA_HOME")

# Gives the chips of this machine's GPUs that attnd runs on, such as 86;90.
function(find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE output ERROR_QUIET TIMEOUT 60)
  string(REPLACE "\n" ";" chips "${output}")
  list(FILTER chips INCLUDE REGEX "^(7[.]5|([89]|[1-9][0-9])[.][0-9])$")
  list(TRANSFORM chips REPLACE "[.]" "")
  list(REMOVE_DUPLICATES chips)
  set(${result} "${chips}" PARENT_SCOPE)
endfunction()

set(wanted OFF)
set(gpus "") # empty unless the build is for this machine's GPUs alone
if(ATTND_CUDA_ARCHITECTURES STREQUAL native)
  find_gpus(gpus)
  if(gpus AND ATTND_NVCC)
    set(wanted ON)
  elseif(gpus AND NOT DEFINED ATTND_CUDA)
    message(WARNING "Building without CUDA. To use this machine's GPU, " ${nvcc_advice})
  endif()
elseif(ATTND_CUDA_ARCHITECTURES OR (ATTND_NVCC AND NOT CMAKE_CROSSCOMPILING))
  set(wanted ON)
endif()
option(ATTND_CUDA "Build the CUDA back end; the default is to if nvcc is there" ${wanted})
if(NOT ATTND_CUDA)
  return()
endif()
if(NOT ATTND_NVCC)
  message(FATAL_ERROR "The CUDA back end needs nvcc: " ${nvcc_advice})
endif()

file(REAL_PATH ${ATTND_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
find_path(ATTND_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include REQUIRED)

set(ATTND_CUDA_ARCHITECTURES all CACHE STRING
    "The chips to compile machine code for: all, native (this machine's), or a list such as 80;90")
if(gpus)
  # A chip that is newer than nvcc runs the PTX.
  execute_process(COMMAND ${ATTND_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  list(JOIN gpus "|" pattern)
  string(REGEX MATCHALL "sm_(${pattern})\n" known "${known}")
  string(REGEX MATCHALL "[0-9]+" architectures "${known}")
elseif(ATTND_CUDA_ARCHITECTURES MATCHES "^(all|native)$")
  set(architectures 75 80 90 100 120) # 80 serves 86 and 89 too
elseif(ATTND_CUDA_ARCHITECTURES MATCHES "^[0-9]+(;[0-9]+)*$")
  set(architectures ${ATTND_CUDA_ARCHITECTURES})
else()
  message(FATAL_ERROR "ATTND_CUDA_ARCHITECTURES is '${ATTND_CUDA_ARCHITECTURES}'; it must be all, "
                      "native, or a list such as 80;90")
endif()
option(ATTND_CUDA_DEBUG "Compile the kernels with -G, for cuda-gdb" OFF)
set(ATTND_CUDA_IMAGES "" CACHE PATH "Another build's images/ folder, to use instead of compiling")

# add_cuda_image(name source lowest [nvcc options...]) makes ${images}/name.fatbin, with PTX for
# sm_${lowest} and machine code for each architecture from that on. If `lowest` is like 90a, it has
# only machine code for that one chip. name.log gets ptxas's report.
if(ATTND_CUDA_IMAGES)
  set(images ${ATTND_CUDA_IMAGES})
else()
  set(images ${PROJECT_BINARY_DIR}/images)
  file(MAKE_DIRECTORY ${images})
endif()
function(add_cuda_image name source lowest)
  # The emulator builds the same kernels for the host.
  set_property(GLOBAL APPEND PROPERTY cuda_images ${name})
  set_property(GLOBAL PROPERTY cuda_image_${name}
               ${lowest} ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${ARGN})
  if(ATTND_CUDA_IMAGES)
    return()
  endif()
  if(lowest MATCHES "a$")
    set(codes sm_${lowest})
  else()
    set(codes compute_${lowest})
    foreach(architecture ${architectures})
      if(architecture GREATER_EQUAL lowest)
        string(APPEND codes ,sm_${architecture})
      endif()
    endforeach()
  endif()
  compile_cuda_image(${images}/${name} ${source} -gencode arch=compute_${lowest},code=[${codes}]
                     -Xfatbin -compress-all ${ARGN})
endfunction()

# embed_cuda_image(name source lowest [nvcc options...]) adds the image, and lists it in `embedded`.
# A build for this machine's GPUs leaves out an image that none of them can run.
function(embed_cuda_image name source lowest)
  set(runs OFF)
  foreach(chip ${gpus})
    if(lowest STREQUAL "${chip}a" OR (NOT lowest MATCHES "a$" AND chip GREATER_EQUAL lowest))
      set(runs ON)
    endif()
  endforeach()
  if(runs OR NOT gpus OR ATTND_TESTS)
    add_cuda_image(${ARGV})
    set(embedded ${embedded} ${name} PARENT_SCOPE)
  endif()
endfunction()

# compile_cuda_image(image source [nvcc options...]) is the rule for image.fatbin and image.log.
function(compile_cuda_image image source)
  cmake_path(GET image FILENAME name)
  add_custom_command(
    OUTPUT ${image}.fatbin
    BYPRODUCTS ${image}.log
    COMMAND sh -c "\"$@\" 2>\"$0\" || ! cat \"$0\" >&2" ${image}.log
            ${ATTND_NVCC} --fatbin -std=c++17 --fmad=false -I ${PROJECT_SOURCE_DIR} -Xptxas -v
            $<$<BOOL:${ATTND_CUDA_DEBUG}>:-G> $<$<BOOL:${ATTND_WERROR}>:--Werror=all-warnings>
            ${ARGN} -MD -MF ${image}.d -o ${image}.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source}
    DEPFILE ${image}.d
    COMMENT "Compiling the kernels of ${name}"
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()
