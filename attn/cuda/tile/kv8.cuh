// An 8-bit KV cache (int8 or fp8 e4m3) on 16-bit tensor cores.
//
// The bytes arrive by cp.async, and are widened exactly in shared memory. So that no stored value
// is rounded, a key's scale multiplies its scores and a value's scale its weights, both in fp32.
#pragma once

#include "attn/cuda/tile/softmax.cuh"

// Widens two of a word's bytes to two 16-bit floats. See attn_byte_value.
template <class Half, attn_kv_format FORMAT> DEVICE uint32_t widen_pair(uint32_t word, int which)
{
    constexpr uint32_t BOTH = 0x00010001, SIGN = 0x8000, BIAS = IS_F16<Half> ? 15 : 127;
    constexpr int MANTISSA = IS_F16<Half> ? 10 : 7;
    uint32_t bytes = ptx::spread_bytes(word, which);
    if constexpr (FORMAT == ATTN_INT8) {
        // From 2^MANTISSA on, the mantissa counts in ones. A byte's top bit stands for -128.
        constexpr uint32_t BASE = (BIAS + MANTISSA) << MANTISSA,
                           MINUS_ONE = SIGN | BIAS << MANTISSA;
        return ptx::multiply_add<Half>(BASE * BOTH | (bytes & 0x80 * BOTH), MINUS_ONE * BOTH,
                                       BASE * BOTH | (bytes & 0x7f * BOTH));
    } else {
        // Shifts the fields into place. A multiplication corrects the exponent bias, which in e4m3
        // is 7.
        constexpr uint32_t FIELDS = SIGN | 0x7f << (MANTISSA - 3), REBIAS = (2 * BIAS - 7)
                                                                            << MANTISSA;
        return ptx::multiply_add<Half>(bytes << (MANTISSA - 3) & FIELDS * BOTH, REBIAS * BOTH, 0);
    }
}

// The stages of a cp_async_pipeline of 8-bit keys and values: see half_stages.
template <class Half, class Shape> struct kv8_stages {
    static constexpr int BLOCK = Shape::BLOCK, DIM = Shape::DIM;
    using tile = smem_tile<BLOCK, DIM>;

    // The current block, widened, and the factors for each key's scores and weights.
    tile q_or_k[1], dout_or_v[1];
    alignas(four_floats) float k_scales[BLOCK], v_scales[BLOCK];

    DEVICE void load(const task &t, int64_t block_start, const row_pointers *from, int stage)
    {
        constexpr int VECTORS = DIM / VECTOR_BYTES;
        UNROLL
        for (int round = 0; round < BLOCK * VECTORS / THREADS; round++) {
            unsigned i = round * THREADS + ptx::thread_index();
            int dim = i % VECTORS * VECTOR_BYTES;
            row_pointers row = from[i / VECTORS];
            ptx::cp_async_16(ptx::shared_address(&keys[stage][2 * i]), row.q_or_k + dim,
                             row.q_or_k && dim < t.head_dim());
            ptx::cp_async_16(ptx::shared_address(&values[stage][2 * i]), row.dout_or_v + dim,
                             row.dout_or_v && dim < t.v_head_dim());
        }
        // The first warps compute the next block's pointers, so the last ones load the scales.
        if (int local = ptx::thread_index() - (THREADS - BLOCK); local >= 0) {
            bool wanted = Shape::MASKED ? from[local].q_or_k != nullptr
                                        : contains(t.work.streamed, block_start + local);
            const attn_kv_shape &kv = t.batch.kv;
            if (kv.callers_fp8)
                ptx::store_shared(scales[stage][local],
                                  wanted ? cuda_scales{kv.k_scale, kv.v_scale} : cuda_scales{});
            else
                ptx::cp_async_8(ptx::shared_address(&scales[stage][local]),
                                wanted ? key_side::locate_scales(t, block_start + local) : nullptr,
                                wanted);
        }
    }

    // Widens a block that has arrived into the current one. It ends with a barrier.
    DEVICE int unpack(const task &t, int stage)
    {
        if (t.batch.kv.format == ATTN_INT8)
            widen_block<ATTN_INT8>(stage);
        else
            widen_block<ATTN_FP8_E4M3>(stage);
        if (t.batch.kv.callers_fp8) {
            restore_nans(*q_or_k, keys[stage]);
            restore_nans(*dout_or_v, values[stage]);
        }
        if (int local = ptx::thread_index() - (THREADS - BLOCK); local >= 0) {
            cuda_scales of_key = ptx::load_shared(scales[stage][local]);
            k_scales[local] = of_key.key * ptx::reciprocal(power_in(of_key.key));
            v_scales[local] = of_key.value;
        }
        ptx::barrier();
        return 0;
    }

  private:
    // The bytes that widen to one vector16.
    struct alignas(8) octet {
        uint32_t words[2];
    };
    static constexpr int OCTETS = DIM / 8; // in a row

    alignas(128) octet keys[Shape::STAGES][BLOCK * OCTETS], values[Shape::STAGES][BLOCK * OCTETS];
    cuda_scales scales[Shape::STAGES][BLOCK];

    // In bf16, q can be so large that q.k fits in fp32 only because the key is small. So there the
    // scale's power of two does multiply the bytes, which keeps them exact.
    static DEVICE float power_in(float scale)
    {
        if (IS_F16<Half>)
            return 1;
        return float_from_bits(float_to_bits(fminf(fmaxf(scale, 0x1p-124F), 0x1p118F)) &
                               0x7f800000);
    }

    template <attn_kv_format FORMAT> static DEVICE vector16 widen(octet bytes)
    {
        vector16 halves;
        UNROLL
        for (int i = 0; i < 4; i++)
            halves.pairs[i] = widen_pair<Half, FORMAT>(bytes.words[i / 2], i % 2);
        return halves;
    }

    template <attn_kv_format FORMAT> DEVICE void widen_block(int stage)
    {
        UNROLL
        for (int round = 0; round < BLOCK * OCTETS / THREADS; round++) {
            unsigned i = round * THREADS + ptx::thread_index();
            int row = i / OCTETS;
            vector16 key = widen<FORMAT>(keys[stage][i]);
            if constexpr (!IS_F16<Half>) {
                float power = power_in(scales[stage][row].key);
                UNROLL
                for (uint32_t &pair : key.pairs)
                    pair = ptx::multiply_add<Half>(pair, ptx::pack<Half>(power, power), 0);
            }
            ptx::store_shared(q_or_k->at(row, i % OCTETS), key);
            ptx::store_shared(dout_or_v->at(row, i % OCTETS), widen<FORMAT>(values[stage][i]));
        }
    }

    // widen_pair makes e4m3's NaN finite: see attn_stored_value. This turns the whole vector around
    // one into NaN, on the thread that widened it.
    static DEVICE void restore_nans(tile &widened, const octet *bytes)
    {
        constexpr uint32_t EACH = 0x01010101, NANS = 0x7fff7fff;
        UNROLL
        for (int round = 0; round < BLOCK * OCTETS / THREADS; round++) {
            unsigned i = round * THREADS + ptx::thread_index();
            octet eight = bytes[i];
            uint32_t carries = 0; // adding 1 to a NaN's magnitude carries into its sign
            UNROLL
            for (uint32_t word : eight.words)
                carries |= (word & 0x7f * EACH) + EACH;
            if (carries & 0x80 * EACH)
                ptx::store_shared(widened.at(i / OCTETS, i % OCTETS),
                                  vector16{{NANS, NANS, NANS, NANS}});
        }
    }
};

// The output accumulator of online_softmax for 8-bit values. A weight times its value's scale can
// have any size, so each row counts in its own unit, about the largest such product so far. Then
// fp16 neither overflows nor loses small values.
template <class Half, int M_TILES, int COLUMNS> struct kv8_accumulator {
    static constexpr int R = 2 * M_TILES;
    static constexpr float LEAST_UNIT = FLT_MIN * WEIGHT_SCALE<Half>;
    float_fragment<M_TILES, COLUMNS> sums;
    float unit[R] = {};

    // The unit shrinks with the weights, so a key whose weight has vanished costs later keys no
    // precision.
    DEVICE void scale_row(int r, float factor)
    {
        unit[r] *= factor;
    }

    // O += P V, for the columns of V from `column` on. `weights` carry WEIGHT_BOOST, and are
    // overwritten.
    template <int BLOCK, int DIM>
    DEVICE void add(float_fragment<M_TILES, BLOCK> &weights, const float *scales,
                    const smem_tile<BLOCK, DIM> &rows, int column)
    {
        float largest[R] = {};
        weights.each([&](float &x, int r, int c) {
            x *= scales[first_column() + column_step(c)] * (1 / WEIGHT_SCALE<Half>);
            largest[r] = fmaxf(largest[r], x);
        });
        make_room(largest);
        UNROLL
        for (int r = 0; r < R; r++)
            weights.scale_row(r, WEIGHT_SCALE<Half> * ptx::reciprocal(unit[r]));
        mma_ab(sums, half_fragment<Half, M_TILES, BLOCK>(weights), rows, column);
    }

    DEVICE float_fragment<M_TILES, COLUMNS> &finish()
    {
        UNROLL
        for (int r = 0; r < R; r++)
            sums.scale_row(r, unit[r]);
        return sums;
    }

  private:
    // Rounds up to a power of two, which has an exact reciprocal and leaves room for the next keys.
    static DEVICE float unit_for(float size)
    {
        return float_from_bits((float_to_bits(size) + 0x7fffff) & 0x7f800000);
    }

    DEVICE void make_room(const float (&largest)[R])
    {
        bool rises = false;
        UNROLL
        for (int r = 0; r < R; r++)
            rises |= fmaxf(largest[r], LEAST_UNIT) > unit[r];
        if (!ptx::warp_any(rises))
            return;
        UNROLL
        for (int r = 0; r < R; r++) {
            float size = fmaxf(lanes_max<QUAD>(largest[r]), LEAST_UNIT);
            if (size > unit[r]) {
                sums.scale_row(r, unit[r] * ptx::reciprocal(unit_for(size)));
                unit[r] = unit_for(size);
            }
        }
    }
};
