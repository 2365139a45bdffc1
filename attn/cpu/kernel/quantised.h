// The 8-bit KV cache (attn/quantise.h defines its formats): quantising on append, and the scales.
//
// The matrix products run on the bytes' own values, which are exact in fp32 and bf16. A key's scale
// then multiplies its score, and a value's scale its weight. So a step attends to the values as
// stored, and prefill and decode keep the same bits.
#pragma once

#include "attn/cpu/append.h"
#include "attn/cpu/kernel/scores.h"
#include "attn/quantise.h"

// ---- Storing ----

// attn_quantise, a vector at a time.
INLINE vec_bits vec_quantise(attn_kv_format format, vec value, float scale)
{
    vec magnitude = vec_abs(value / scale);
    magnitude = vec_select(magnitude < attn_format_limit(format), magnitude,
                           vec_splat(attn_format_limit(format)));
    vec_bits negative = (vec_bits)((vec_int)value >> 31);
    if (format == ATTN_INT8)
        return ((vec_bits) __builtin_convertvector(vec_round(magnitude), vec_int) ^ negative) -
               negative;
    vec_bits bits = (vec_bits)magnitude;
    vec_bits normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    vec_int subnormal = __builtin_convertvector(vec_round(magnitude * 0x1p9F), vec_int);
    return (vec_bits)vec_select(magnitude < 0x1p-6F, (vec)subnormal, (vec)normal) |
           (negative & 0x80);
}

// Reads whole vectors. Compared as integers, magnitudes keep their order and a NaN is the largest.
static float largest_magnitude(const float *values, int64_t count)
{
    vec largest = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec magnitude = vec_abs(vec_load(values + i));
        largest = vec_select((vec_int)magnitude > (vec_int)largest, magnitude, largest);
    }
    int64_t bits = 0;
    for (int lane = 0; lane < LANES; lane++)
        bits = max64(bits, ((vec_int)largest)[lane]);
    return float_from_bits((uint32_t)bits);
}

// Returns the row's scale. It fills whole vectors of `to`.
static float quantise_row(const attn_kv_shape *kv, char *to, row_view row, float fixed_scale)
{
    float values[ATTN_MAX_HEAD_DIM];
    clear_floats(values + round_down(row.count - 1, LANES), LANES);
    widen(kv->dtype, values, PANEL, row);
    float scale = attn_row_scale(kv->format, fixed_scale, largest_magnitude(values, row.count));
    for (int64_t i = 0; i < row.count; i += LANES) {
        vec_bytes bytes = __builtin_convertvector(
            vec_quantise(kv->format, vec_load(values + i), scale), vec_bytes);
        memcpy(to + i, &bytes, sizeof bytes);
    }
    return scale;
}

static void append_quantised(const attn_batch *batch, const attn_sequence *sequence,
                             int64_t kv_head, attn_span tokens)
{
    const attn_kv_shape *kv = &batch->kv;
    for (int64_t token = tokens.begin; token < tokens.end; token++) {
        char record[MAX_RECORD_BYTES];
        float scales[2];
        scales[0] = scales[1] = quantise_row(
            kv, record, row_at(&sequence->k, token, kv_head, kv->head_dim), kv->k_scale);
        if (!kv->latent)
            scales[1] =
                quantise_row(kv, record + record_v_offset(kv),
                             row_at(&sequence->v, token, kv_head, kv->v_head_dim), kv->v_scale);
        memcpy(record + record_scales_offset(kv), scales, sizeof scales);
        cpu_store_record(batch, sequence, kv_head, sequence->position + token, record);
    }
}

// ---- Reading ----

// vec_load_bytes gives a byte's value divided by this.
static inline float byte_rescale(attn_kv_format format)
{
    return format == ATTN_INT8 ? 1 : FP8_RESCALE;
}

INLINE vec vec_load_bytes(attn_kv_format format, const char *from)
{
    return format == ATTN_INT8 ? vec_load_int8(from) : vec_load_fp8(from);
}

// `widen` for bytes.
static void widen_bytes(attn_kv_format format, float *to, int64_t pitch, const char *from,
                        int64_t stride, int64_t count)
{
    char gathered[ATTN_MAX_HEAD_DIM];
    if (stride != 1) {
        for (int64_t i = 0; i < count; i++)
            gathered[i] = from[i * stride];
        from = gathered;
    }
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store(widened(to, pitch, i), vec_load_bytes(format, from + i));
    if (i < count) {
        char last[LANES] = {0};
        memcpy(last, from + i, (size_t)(count - i));
        vec_store(widened(to, pitch, i), vec_load_bytes(format, last));
    }
}

// The scale of a row of the caller's own fp8. As in a cache, it is NaN if the row holds one: the
// vectors read e4m3's NaN as a finite value.
INLINE float scale_of_row(row_view row, float fixed)
{
    typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
    sixteen_bytes carries = {0}; // adding 1 to a NaN's magnitude carries into its sign
    int64_t i = 0;
    for (sixteen_bytes bytes; row.stride == 1 && i + 16 <= row.count; i += 16) {
        memcpy(&bytes, row.data + i, sizeof bytes);
        carries |= (bytes & 0x7f) + 1;
    }
    uint64_t words[2];
    memcpy(words, &carries, sizeof words);
    for (; i < row.count; i++)
        words[0] |= (row.data[i * row.stride] & 0x7fU) + 1;
    return (words[0] | words[1]) & 0x8080808080808080 ? NAN : fixed;
}

// Loads the scales of the sequence's key `index`, which is `token` of these rows.
INLINE void load_scales(const task *t, const attn_key *key, int64_t token, int64_t index)
{
    const attn_kv_shape *kv = &t->batch->kv;
    float scales[2];
    if (kv->callers_fp8) {
        scales[0] = scale_of_row(row_at(&key->k, token, 0, kv->head_dim), kv->k_scale);
        scales[1] = scale_of_row(row_at(&key->v, token, 0, kv->v_head_dim), kv->v_scale);
    } else {
        memcpy(scales, key->k.data + record_scales_offset(kv), sizeof scales);
    }
    for (int64_t k_or_v = 0; k_or_v < 2; k_or_v++)
        t->scratch->scales[k_or_v * BLOCK_KEYS + index % BLOCK_KEYS] = scales[k_or_v];
}

// Bytes are large where their scale is small, so q times them could overflow though q.k does not.
// So a huge q is divided by its q_scale here, and apply_k_scales multiplies that back.
static void shrink_huge_queries(const task *t)
{
    for (int64_t row = 0; row < t->rows; row++) {
        float *q = t->q.data + row * t->dims;
        int64_t dims = t->batch->kv.head_dim;
        memset(q + dims, 0, (size_t)(t->dims - dims) * sizeof *q);
        float scale = largest_magnitude(q, dims) > 0x1p100F ? 0x1p28F : 1;
        for (int64_t i = 0; i < dims && scale != 1; i++)
            q[i] /= scale;
        t->scratch->rows[row].q_scale = scale;
    }
}

// Turns q times the bytes into q.k, and that into scores.
INLINE void apply_k_scales(const task *t, const row_info *row, attn_span columns, float *s)
{
    const float *scales = t->scratch->scales;
    float q_scale = row->q_scale;
    float scale = t->batch->options.scale;
    for (int64_t i = columns.begin; i < columns.end; i += LANES)
        vec_store(s + i, vec_load(s + i) * vec_load(scales + i) * q_scale * scale);
}

// A hidden key's scale may be anything, and its weight must stay 0.
INLINE void apply_v_scales(const task *t, key_set visible, attn_span columns, float *p)
{
    const float *scales = t->scratch->scales + BLOCK_KEYS;
    float rescale = byte_rescale(t->batch->kv.format);
    for (int64_t i = columns.begin; i < columns.end; i += LANES)
        vec_store(p + i, vec_load(p + i) * rescale * vec_load(scales + i));
    fill_outside(p, columns, visible, 0);
}
