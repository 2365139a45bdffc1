// Element types, and their scalar conversions. Elements may sit at any address.
#pragma once

#include <math.h>
#include <string.h>

#include "base/arith.h"

// ATTN_BOOL is only for masks. ATTN_FP8 is e4m3, and is only for k and v in the caller's pages.
typedef enum { ATTN_F32, ATTN_F16, ATTN_BF16, ATTN_BOOL, ATTN_FP8 } attn_dtype;

HOST_DEVICE int64_t attn_dtype_size(attn_dtype dtype)
{
    return dtype == ATTN_F32 ? 4 : dtype >= ATTN_BOOL ? 1 : 2;
}

static inline const char *attn_dtype_name(attn_dtype dtype)
{
    static const char *const names[] = {"float32", "float16", "bfloat16", "bool", "float8_e4m3fn"};
    return names[dtype];
}

HOST_DEVICE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

HOST_DEVICE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return float_from_bits(sign | 0x7f800000 | magnitude);
    // The exponent biases differ by 112. Multiplying, unlike adding, is right for subnormals too.
    return float_from_bits(sign | float_to_bits(float_from_bits(magnitude) * 0x1p112F));
}

// Both narrowing conversions round to nearest, ties to even.
static inline uint16_t float_to_f16(float value)
{
    uint32_t sign = float_to_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = float_to_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00);
    if (magnitude >= float_to_bits(65520.0F))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < float_to_bits(0x1p-14F)) {
        // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
        float shifted = float_from_bits(magnitude) + 0.5F;
        return (uint16_t)(sign | (float_to_bits(shifted) - float_to_bits(0.5F)));
    }
    magnitude += 0xfff + (magnitude >> 13 & 1);
    return (uint16_t)(sign | ((magnitude >> 13) - (112 << 10)));
}

static inline uint16_t float_to_bf16(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return 0x7fc0;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The least magnitude that rounds to infinity in a floating dtype.
HOST_DEVICE float attn_dtype_overflow(attn_dtype dtype)
{
    return dtype == ATTN_F32 ? INFINITY : dtype == ATTN_F16 ? 65520.0F : 0x1.ffp127F;
}

static inline float attn_load(attn_dtype dtype, const char *element)
{
    if (dtype == ATTN_F32) {
        float value;
        memcpy(&value, element, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, element, sizeof half);
    return dtype == ATTN_F16 ? float_from_f16(half) : float_from_bits((uint32_t)half << 16);
}

static inline void attn_store(attn_dtype dtype, char *element, float value)
{
    if (dtype == ATTN_F32) {
        memcpy(element, &value, sizeof value);
        return;
    }
    uint16_t half = dtype == ATTN_F16 ? float_to_f16(value) : float_to_bf16(value);
    memcpy(element, &half, sizeof half);
}
