// The KV cache's 8-bit formats, fp8 e4m3 and int8. Every back end stores the same bytes and scales
// for the same keys.
//
// An element is its byte's value times its row's scale. A row is one token's key, or value,
// for one head. Scales never span tokens, so a token's bytes do not depend on its neighbours.
#pragma once

#include <float.h>

#include "attn/attn.h"

HOST_DEVICE float attn_format_limit(attn_kv_format format)
{
    return format == ATTN_INT8 ? 127.0F : 448.0F;
}

// `largest` is the row's largest magnitude, or NaN if it holds one. `fixed` is the cache's fixed
// scale, or 0. A row that is not finite gets the scale NaN, which is how a NaN report finds it.
HOST_DEVICE float attn_row_scale(attn_kv_format format, float fixed, float largest)
{
    if (!(largest <= FLT_MAX))
        return NAN;
    return fixed > 0 ? fixed : fmaxf(largest / attn_format_limit(format), FLT_MIN);
}

// Rounds value / scale to nearest, ties to even, and saturates. It never gives e4m3's NaN.
HOST_DEVICE uint8_t attn_quantise(attn_kv_format format, float value, float scale)
{
    float size = fminf(fabsf(value / scale), attn_format_limit(format));
    if (format == ATTN_INT8)
        return (uint8_t)(int)copysignf(rintf(size), value);
    uint32_t sign = float_to_bits(value) >> 24 & 0x80;
    if (size < 0x1p-6F) // subnormal, in steps of 2^-9
        return (uint8_t)(sign | (uint32_t)rintf(size * 0x1p9F));
    uint32_t bits = float_to_bits(size);
    bits += 0x7ffff + (bits >> 20 & 1);
    return (uint8_t)(sign | ((bits >> 20) - (120 << 3))); // the exponent biases differ by 120
}

// A byte's value, without the row's scale. It is exact in fp16 and bf16 too.
HOST_DEVICE float attn_byte_value(attn_kv_format format, uint8_t byte)
{
    if (format == ATTN_INT8)
        return (float)(int8_t)byte;
    return float_from_bits((uint32_t)(byte & 0x80) << 24 | (uint32_t)(byte & 0x7f) << 20) *
           0x1p120F;
}

// A cache keeps a row's NaN in its scale, and its padding may be any byte. So only the caller's own
// bytes can be NaN.
HOST_DEVICE float attn_stored_value(const attn_kv_shape *kv, uint8_t byte)
{
    return kv->callers_fp8 && (byte & 0x7f) == 0x7f ? NAN : attn_byte_value(kv->format, byte);
}
