#include "attn/cpu/pages.h"

#include "attn/cpu/layout.h"

// Strides are in bytes.
static inline void copy_elements(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                                 int64_t count, int64_t size)
{
    if (to_stride == size && from_stride == size) {
        memcpy(to, from, (size_t)(count * size));
    } else if (size == 2) {
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * to_stride, from + i * from_stride, 2);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * to_stride, from + i * from_stride, 4);
    }
}

void cpu_append_tokens(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                       attn_span tokens)
{
    const attn_kv_shape *kv = &batch->kv;
    int64_t size = attn_dtype_size(kv->dtype);
    int64_t k_stride = sequence->k.dim_stride;
    int64_t v_stride = sequence->v.dim_stride;

    for (int64_t token = tokens.begin; token < tokens.end; token++) {
        const char *k = attn_row(&sequence->k, token, kv_head);
        const char *v = attn_row(&sequence->v, token, kv_head);
        int64_t key = sequence->position + token;
        if (!page_has_panels(batch->page_size)) {
            attn_key row = key_in_rows(batch, sequence, kv_head, key);
            copy_elements(row.k.data, size, k, k_stride, kv->head_dim, size);
            copy_elements(row.v.data, size, v, v_stride, kv->v_head_dim, size);
            continue;
        }

        int64_t slot = key % PANEL;
        char *panel = page_slot(batch, sequence, kv_head, key - slot);
        copy_elements(panel + slot * size, PANEL * size, k, k_stride, kv->head_dim, size);
        char *values = panel + (panel_values_offset(kv) + slot * PANEL) * size;
        for (int64_t dim = 0; dim < kv->v_head_dim; dim += PANEL)
            copy_elements(values + dim * PANEL * size, size, v + dim * v_stride, v_stride,
                          min64(PANEL, kv->v_head_dim - dim), size);
    }
}

void cpu_read_key(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                  int64_t key, float *k, float *v)
{
    const attn_kv_shape *kv = &batch->kv;
    if (!page_has_panels(batch->page_size)) {
        attn_key rows = key_in_rows(batch, sequence, kv_head, key);
        for (int64_t d = 0; d < kv->head_dim; d++)
            k[d] = attn_element(kv->dtype, &rows.k, 0, 0, d);
        for (int64_t d = 0; d < kv->v_head_dim; d++)
            v[d] = attn_element(kv->dtype, &rows.v, 0, 0, d);
        return;
    }
    int64_t size = attn_dtype_size(kv->dtype);
    int64_t slot = key % PANEL;
    const char *panel = page_slot(batch, sequence, kv_head, key - slot);
    const char *values = panel + (panel_values_offset(kv) + slot * PANEL) * size;
    for (int64_t d = 0; d < kv->head_dim; d++)
        k[d] = attn_load(kv->dtype, panel + (d * PANEL + slot) * size);
    for (int64_t d = 0; d < kv->v_head_dim; d++)
        v[d] = attn_load(kv->dtype, values + (d / PANEL * SQUARE + d % PANEL) * size);
}
