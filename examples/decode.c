// Prefills a prompt and decodes a few tokens, with the keys and values kept in the daemon.
//
//   cc decode.c $(pkg-config --cflags --libs attnd) -o decode
//   ./decode [ADDRESS]
//
// All keys are alike and token j's value is j, so the token at position p comes out as p / 2.
#include <attnd.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAYERS = 2, HEADS = 4, KV_HEADS = 2, DIM = 64, PROMPT = 20, DECODED = 3 };

static void fail(void)
{
    fprintf(stderr, "decode: %s\n", attnd_last_error()->message);
    exit(EXIT_FAILURE);
}

static void check(attnd_code code)
{
    if (code != ATTND_OK)
        fail();
}

// Any memory will do, but the daemon works on attnd_alloc's without a copy.
static attnd_tensor new_tensor(attnd_client *client, int64_t tokens, int64_t heads)
{
    void *data = attnd_alloc(client, (size_t)(tokens * heads * DIM) * sizeof(float));
    if (!data)
        fail();
    return attnd_packed(data, ATTND_FLOAT32, tokens, heads, DIM);
}

// Sets all of token i to first + i * increment.
static void fill(attnd_tensor tensor, int64_t first, int64_t increment)
{
    float *element = tensor.data;
    for (int64_t token = 0; token < tensor.shape[0]; token++)
        for (int64_t i = 0; i < tensor.strides[0]; i++)
            *element++ = (float)(first + token * increment);
}

static void add_tokens(attnd_client *client, attnd_id cache, attnd_id sequence, int64_t count)
{
    int64_t length;
    check(attnd_sequence_length(client, sequence, &length, NULL));

    attnd_attention attention = ATTND_ATTENTION_INIT;
    attention.causal = true;
    attention.q = new_tensor(client, count, HEADS);
    attention.k = new_tensor(client, count, KV_HEADS);
    attention.v = new_tensor(client, count, KV_HEADS);
    attention.out = new_tensor(client, count, HEADS);
    fill(attention.q, 1, 0);
    fill(attention.k, 1, 0);
    fill(attention.v, length, 1);

    attnd_id step;
    check(attnd_step_begin(client, cache, &sequence, &count, 1, NULL, &step, NULL));
    for (int64_t layer = 0; layer < LAYERS; layer++)
        check(attnd_step_layer(client, step, layer, &attention, NULL));
    check(attnd_step_commit(client, step, NULL));

    const float *out = attention.out.data;
    printf("position %d: %.1f\n", (int)(length + count - 1), out[(count - 1) * HEADS * DIM]);
    attnd_free(attention.q.data);
    attnd_free(attention.k.data);
    attnd_free(attention.v.data);
    attnd_free(attention.out.data);
}

int main(int count, char **arguments)
{
    attnd_client *client;
    check(attnd_connect(count > 1 ? arguments[1] : NULL, NULL, &client, NULL));

    attnd_layer layers[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++)
        layers[layer] = (attnd_layer){.kv_heads = KV_HEADS, .head_dim = DIM, .v_head_dim = DIM};
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = "decode-example";
    config.layers = layers;
    config.layer_count = LAYERS;
    attnd_id cache;
    attnd_id sequence;
    check(attnd_cache_open(client, &config, &cache, NULL));
    check(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));

    add_tokens(client, cache, sequence, PROMPT);
    for (int i = 0; i < DECODED; i++)
        add_tokens(client, cache, sequence, 1);

    attnd_cache_stats stats = ATTND_CACHE_STATS_INIT;
    check(attnd_cache_get_stats(client, cache, &stats, NULL));
    printf("%d tokens in %d pages\n", (int)stats.tokens, (int)stats.pages_used);
    attnd_close(client); // and with it the sequence
    return 0;
}
