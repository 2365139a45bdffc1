# The engine's tests on the CUDA back end. They run on the emulator, and on a GPU from the bundle.
target_sources(test_support PRIVATE support/gpu.c support/mirror.c)

# add_emulated_test(name [ENVIRONMENT settings...] COMMAND command...)
function(add_emulated_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "ENVIRONMENT;COMMAND")
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  set_tests_properties(${name} PROPERTIES LABELS emu TIMEOUT 900
    FAIL_REGULAR_EXPRESSION "Running 0 test"
    ENVIRONMENT "LD_LIBRARY_PATH=${emulator_folder};${test_ENVIRONMENT}")
endfunction()

foreach(name cuda_host cuda_kernels cuda_nan_search cuda_pages cuda_tokens quick_check)
  add_executable(test_${name} cuda/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_emulated_test(${name} COMMAND test_${name})
endforeach()

add_executable(test_cuda_wgmma cuda/test_cuda_wgmma.c)
target_link_libraries(test_cuda_wgmma PRIVATE test_support)
add_emulated_test(cuda_wgmma ENVIRONMENT EMU_CHIP=sm_90 EMU_SEED=5 COMMAND test_cuda_wgmma)
# Short, for the sanitizers' sake: it takes the host through the TMA descriptors of tensors and pages.
add_emulated_test(wgmma_maps ENVIRONMENT EMU_CHIP=sm_90 EMU_SEED=7 COMMAND test_cuda_wgmma pages_*)

add_emulated_test(cuda_forward ENVIRONMENT EMU_CHIP=sm_90 EMU_SEED=1 COMMAND test_forward cuda)
add_emulated_test(wgmma_backward ENVIRONMENT EMU_CHIP=sm_90 EMU_SEED=6 COMMAND test_backward wgmma aligned_*)
add_emulated_test(cuda_backward ENVIRONMENT EMU_SEED=2 COMMAND test_backward cuda)
add_emulated_test(cuda_paged ENVIRONMENT EMU_SEED=3 COMMAND test_paged cuda)
add_emulated_test(cuda_stored ENVIRONMENT EMU_SEED=4 COMMAND test_stored cuda)
# On this chip the general kernels take the 16-bit dtypes too.
add_emulated_test(cuda_sm_75 ENVIRONMENT EMU_CHIP=sm_75 COMMAND test_backward cuda random_*)

if(ATTND_EMULATOR) # the rest needs an emulator of this build's own
  return()
endif()

# Mutants: the real kernels with one fault each, which the tests must catch. Each has `right` in
# `file` replaced by `wrong`, and passes only if the command's output shows the `expected` failure.
function(add_mutant name family file right wrong expected)
  set(original ${PROJECT_SOURCE_DIR}/attn/cuda/tile/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} source)
  string(REPLACE "${right}" "${wrong}" mutated "${source}")
  if(mutated STREQUAL source)
    message(FATAL_ERROR "The mutant ${name} needs `${right}` in ${file}")
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(CONFIGURE OUTPUT ${folder}/attn/cuda/tile/${file} CONTENT "${mutated}" @ONLY)
  add_emulated_kernels(${name} ${PROJECT_SOURCE_DIR}/attn/cuda/kernel/${family}.cu -DHALF=bf16
                       -DHEAD=64 -I${folder})
  add_test(NAME ${name} COMMAND ${ARGN})
  if(family STREQUAL wgmma)
    set(chip EMU_CHIP=sm_90)
  endif()
  set_tests_properties(${name} PROPERTIES LABELS emu-only PASS_REGULAR_EXPRESSION "${expected}"
    ENVIRONMENT "LD_LIBRARY_PATH=${emulator_folder};EMU_REPLACE=${family}_bf16_64=${name};${chip}")
endfunction()

add_mutant(without_barrier mma cp_async_pipeline.cuh "t.barrier_and_poll("
           "false && ("
           "emu: mma_[^\n]*races with" test_backward cuda aligned_*)
add_mutant(without_wait mma cp_async_pipeline.cuh "ptx::cp_async_wait<STAGES - 2>()" ""
           "emu: mma_[^\n]*has not waited for" test_backward cuda aligned_*)
add_mutant(with_32_bit_offset mma task.cuh "attn_row(&rows, key, t.storage.kv_head)"
           "attn_row(&rows, 0, t.storage.kv_head) + (int)(key * rows.token_stride)"
           "FAILED  . tensors_whose_offsets" test_cuda_kernels tensors_whose_*)
add_mutant(with_wrong_phase wgmma ring.cuh "full_barrier(n), n / STAGES % 2" "full_barrier(n), 0"
           "emu: wgmma_[^\n]*(deadlock|races with)" test_cuda_wgmma long_*)
add_mutant(without_wgmma_wait wgmma wgmma_gemm.cuh "ptx::wgmma_wait<pending>();" ""
           "emu: wgmma_[^\n]*product that it has not waited for" test_cuda_wgmma long_*)
add_mutant(with_wrong_swizzle wgmma smem_descriptor.cuh "SWIZZLE_128_BYTES = 1"
           "SWIZZLE_128_BYTES = 2"
           "emu: wgmma_[^\n]*a product.s read|ERROR[^\n]*, not " test_cuda_wgmma long_*)
