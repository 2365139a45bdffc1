add_executable(ceilings ceilings.c)
target_link_libraries(ceilings PRIVATE base)
# It measures this machine, with the widest vectors that it has.
target_compile_options(ceilings PRIVATE -O3 -march=native -ffp-contract=fast)
