// The vector layer: the SIMD operations that the kernels are written in.
//
// `vec` is the compiler's own vector of LANES floats, so + - * / and comparisons need no wrappers.
// Each file in vec/ supplies the rest:
//
//   LANES                  floats in a vector; it divides 16
//   TILE_ROWS              a register tile's rows, and
//   TILE_SQUARES           its columns in sixteens: as large as leaves registers for the operands
//   vec_fma                a * b + c
//   vec_max                of two vectors; vec_reduce_max of one vector's lanes
//   vec_movemask           one bit for each lane of a comparison
//   vec_round              to the nearest whole number
//   vec_times_pow2         a * 2^n for whole n <= 0, and 0 wherever n < MIN_EXPONENT
//   vec_zip                interleaves two vectors
//   vec_transpose          with HAS_VEC_TRANSPOSE only: a square of LANES vectors
//   vec_load_f16, vec_load_bf16, vec_store_f16, vec_load_int8
//   vec_load_fp8           e4m3 values divided by FP8_RESCALE
//   vec_deinterleave_fp8   with FP8_DEINTERLEAVE only: the even and the odd of those, as fp16
//
// Kernels are compiled with -ffp-contract=off: each operation rounds as written, wherever inlined.
#pragma once

#include "attn/dtype.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define DO_NOT_UNROLL _Pragma("GCC unroll 1")

// Smaller weights become 0. They are far below any rounding error, and subnormals are slow.
#define MIN_EXPONENT (-125.0F)

// An e4m3 byte becomes an fp16 by a shift, subnormals included: extend its sign, move it up 7 bits,
// and clear the second copy of the sign. The exponent biases differ by 8.
#define FP8_SHIFT 7
#define FP8_SIGN_COPY 0x4000
#define FP8_RESCALE 256.0F

#if defined(ISA_avx512) || defined(ISA_avx512bf16)
#include "attn/cpu/kernel/vec/avx512.h"
#elif defined(ISA_avx2)
#include "attn/cpu/kernel/vec/avx2.h"
#elif defined(ISA_neon)
#include "attn/cpu/kernel/vec/neon.h"
#else
#include "attn/cpu/kernel/vec/portable.h"
#endif

#ifndef FP8_DEINTERLEAVE
#define FP8_DEINTERLEAVE 0
#endif

typedef int32_t vec_int __attribute__((vector_size(sizeof(vec))));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef uint8_t vec_bytes __attribute__((vector_size(sizeof(vec) / 4)));
typedef uint16_t vec_halves __attribute__((vector_size(sizeof(vec) / 2)));

// Prefetches into L2. The address need not be valid.
INLINE void prefetch(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

// Loads and stores take any alignment.
INLINE vec vec_load(const void *from)
{
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void vec_store(void *to, vec value)
{
    memcpy(to, &value, sizeof value);
}

// Subtracting +0 changes no value, not even -0, so this compiles to a broadcast.
INLINE vec vec_splat(float value)
{
    return value - (vec){0};
}

// `mask` comes from a comparison.
INLINE vec vec_select(vec_int mask, vec yes, vec no)
{
    return (vec)(((vec_int)yes & mask) | ((vec_int)no & ~mask));
}

// Bit i is set if lane i of a comparison is. vec_spread_bits is the reverse.
INLINE uint32_t vec_true_lanes(vec_int mask)
{
    return vec_movemask((vec)mask);
}

INLINE vec_int vec_spread_bits(uint32_t bits)
{
    static const uint32_t powers[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                      256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return ((vec_bits)vec_load(powers) & bits) != 0;
}

INLINE vec vec_abs(vec value)
{
    return (vec)((vec_bits)value & 0x7fffffff);
}

// float_to_bf16, a vector at a time.
INLINE void vec_store_bf16(void *to, vec value)
{
    vec_bits bits = (vec_bits)value;
    vec rounded = (vec)(bits + 0x7fff + (bits >> 16 & 1));
    vec_int is_nan = (vec_int)(bits & 0x7fffffff) > 0x7f800000;
    bits = (vec_bits)vec_select(is_nan, vec_splat(__builtin_nanf("")), rounded);
    vec_halves halves = __builtin_convertvector(bits >> 16, vec_halves);
    memcpy(to, &halves, sizeof halves);
}

// ATTN_FP8 comes divided by FP8_RESCALE.
INLINE vec vec_load_as(attn_dtype dtype, const char *from)
{
    return dtype == ATTN_F32   ? vec_load(from)
           : dtype == ATTN_FP8 ? vec_load_fp8(from)
           : dtype == ATTN_F16 ? vec_load_f16(from)
                               : vec_load_bf16(from);
}

INLINE void vec_store_as(attn_dtype dtype, char *to, vec value)
{
    if (dtype == ATTN_F32)
        vec_store(to, value);
    else if (dtype == ATTN_F16)
        vec_store_f16(to, value);
    else
        vec_store_bf16(to, value);
}

// 0, 1, 2, ...
INLINE vec vec_lane_numbers(void)
{
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(numbers);
}

// Sums the lanes pairwise, in a fixed order: each round adds the upper half to the lower.
INLINE float vec_reduce_add(vec value)
{
    UNROLL
    for (int half = LANES / 2; half > 0; half /= 2) {
        vec lower;
        vec upper;
        vec_zip(value, value, &lower, &upper);
        value = lower + upper;
    }
    return value[0];
}

#ifndef HAS_VEC_TRANSPOSE
// Zipping row i with row i + LANES/2 rotates each element's (row, lane) index by one bit.
INLINE void vec_transpose(vec rows[LANES])
{
    UNROLL
    for (int bit = 1; bit < LANES; bit *= 2) {
        vec zipped[LANES];
        UNROLL
        for (int64_t i = 0; i < LANES / 2; i++)
            vec_zip(rows[i], rows[i + LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
        UNROLL
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}
#endif

// e^x for x <= 0. Exactly 1 at 0 and exactly 0 at -inf; a NaN stays one.
INLINE vec vec_exp(vec x)
{
    vec exponent = x * 1.44269504F;
    vec whole = vec_round(exponent);
    vec fraction = exponent - whole;
    // The minimax polynomial for 2^f on [-1/2, 1/2] with constant term 1: relative error 1e-7.
    vec power = vec_splat(0.0013264727F);
    power = vec_fma(power, fraction, vec_splat(0.009671513F));
    power = vec_fma(power, fraction, vec_splat(0.055507336F));
    power = vec_fma(power, fraction, vec_splat(0.24022242F));
    power = vec_fma(power, fraction, vec_splat(0.693147F));
    power = vec_fma(power, fraction, vec_splat(1.0F));
    return vec_times_pow2(power, whole);
}

// tanh(x), and in `slope` its derivative. Both are accurate relative to their own size.
INLINE vec vec_tanh(vec x, vec *slope)
{
    vec magnitude = vec_abs(x);
    vec e = vec_exp(magnitude * -2.0F);
    vec inverse = 1.0F / (1.0F + e);
    *slope = 4.0F * e * inverse * inverse;
    vec far = (vec)((vec_bits)((1.0F - e) * inverse) | ((vec_bits)x & 0x80000000));

    // Near 0, where 1 - e cancels: the minimax polynomial in x^2 for tanh(x) / x up to 5/8.
    vec square = x * x;
    vec series = vec_splat(-0.005704947F);
    series = vec_fma(series, square, vec_splat(0.020639053F));
    series = vec_fma(series, square, vec_splat(-0.053739704F));
    series = vec_fma(series, square, vec_splat(0.13331442F));
    series = vec_fma(series, square, vec_splat(-0.3333328F));
    return vec_select(magnitude < 0.625F, vec_fma(series * square, x, x), far);
}
