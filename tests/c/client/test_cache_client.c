// The cache service through libattnd: what only a C caller can get wrong, or has to free.
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/support/daemon.h"

static test_daemon daemon_;
static attnd_client *client;
static attnd_id cache;

static attnd_cache_config config_of(const char *name, const attnd_layer *layers, size_t count)
{
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = name;
    config.layers = layers;
    config.layer_count = count;
    config.page_size = 2;
    return config;
}

static int start(void **state)
{
    (void)state;
    daemon_ = daemon_start("cpu", NULL);
    assert_ok(attnd_connect(daemon_.address, NULL, &client, NULL));
    attnd_layer layer = {.kv_heads = 1, .head_dim = 1, .v_head_dim = 1, .latent = true};
    attnd_cache_config config = config_of("model", &layer, 1);
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    return 0;
}

static int stop(void **state)
{
    (void)state;
    attnd_close(client);
    daemon_stop(&daemon_);
    return 0;
}

static attnd_sequence_options named(const char *name)
{
    attnd_sequence_options options = ATTND_SEQUENCE_OPTIONS_INIT;
    options.name = name;
    return options;
}

// Every query is 0, so `out` is the mean of the keys that each new token sees.
static attnd_id attend(attnd_id sequence, const attnd_step_options *options, float *keys,
                       int64_t count, float *out)
{
    attnd_id step;
    assert_ok(attnd_step_begin(client, cache, &sequence, &count, 1, options, &step, NULL));
    float zeros[4] = {0};
    attnd_attention attention = ATTND_ATTENTION_INIT;
    attention.q = attnd_packed(zeros, ATTND_FLOAT32, count, 1, 1);
    attention.k = attnd_packed(keys, ATTND_FLOAT32, count, 1, 1);
    attention.out = attnd_packed(out, ATTND_FLOAT32, count, 1, 1);
    attention.causal = true;
    assert_ok(attnd_step_layer(client, step, 0, &attention, NULL));
    return step;
}

static void keys_or_values_are_read_alone_and_without_blocking(void **state)
{
    (void)state;
    attnd_id sequence;
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));
    float out[3];
    attnd_id step = attend(sequence, NULL, (float[]){1, 2, 3}, 3, out);
    assert_ok(attnd_step_commit(client, step, NULL));

    attnd_tensor backwards = {out + 1, ATTND_FLOAT32, 3, {2, 1, 1}, {-1, 1, 1}};
    assert_ok(attnd_sequence_read(client, sequence, 0, 1, 3, &backwards, NULL, NULL, NULL));
    assert_true(out[0] == 3 && out[1] == 2);
    assert_int_equal(attnd_sequence_read(client, sequence, 0, 1, 3, NULL, NULL, NULL, NULL),
                     ATTND_INVALID_ARGUMENT);

    attnd_call *call;
    assert_ok(attnd_sequence_read(client, sequence, 0, 0, 2, NULL, &backwards, NULL, &call));
    assert_ok(attnd_sequence_close(client, sequence, NULL));
    assert_ok(attnd_wait(call, -1));
    attnd_call_free(call);
    assert_true(out[0] == 2 && out[1] == 1);
}

static void a_path_is_kept_named_and_found_again(void **state)
{
    (void)state;
    attnd_sequence_options options = named("chat");
    options.lease = 90;
    attnd_id sequence;
    assert_ok(attnd_sequence_open(client, cache, &options, &sequence, NULL, NULL));

    attnd_step_options tree = ATTND_STEP_OPTIONS_INIT;
    tree.parents = (int64_t[]){-1, 0, 0};
    tree.parent_count = 3;
    float out[3];
    attnd_id step = attend(sequence, &tree, (float[]){2, 4, 8}, 3, out);
    assert_true(out[0] == 2 && out[1] == 3 && out[2] == 5);
    attnd_paths keep = {sizeof keep, (int64_t[]){2}, 1, (int64_t[]){0, 2}, 2};
    assert_ok(attnd_step_commit_paths(client, step, &keep, NULL));

    const int64_t ids[] = {7, 9, 11};
    int64_t *tokens;
    size_t count;
    assert_ok(attnd_sequence_extend(client, sequence, ATTND_AFTER_KNOWN_IDS, ids, 2, NULL));
    assert_ok(attnd_sequence_extend(client, sequence, 1, ids + 1, 2, NULL));
    assert_ok(attnd_sequence_get_tokens(client, sequence, &tokens, &count, NULL));
    assert_int_equal(count, 3);
    assert_memory_equal(tokens, ids, sizeof ids);
    free(tokens);

    options = named("again");
    options.tokens = ids;
    options.token_count = 3;
    int64_t length;
    assert_ok(attnd_sequence_detach(client, sequence, NULL));
    assert_ok(attnd_sequence_open(client, cache, &options, &sequence, &length, NULL));
    assert_int_equal(length, 2);
    attend(sequence, NULL, (float[]){2}, 1, out);
    assert_true(fabsf(out[0] - 4) < 1e-6F);

    attnd_sequence_info **all;
    assert_ok(attnd_cache_list_sequences(client, cache, &all, NULL));
    assert_string_equal(all[0]->name, "again");
    assert_string_equal(all[1]->name, "chat");
    assert_true(all[0]->attached && !all[1]->attached && !all[2]);
    assert_true(all[1]->length == 2 && all[1]->known_tokens == 3 && all[1]->lease_left <= 90);
    free(all);
}

static void calls_that_are_given_up_are_undone_and_free_no_named_sequence(void **state)
{
    (void)state;
    attnd_sequence_options options = named("kept");
    attnd_id sequence;
    attnd_id fork;
    assert_ok(attnd_sequence_open(client, cache, &options, &sequence, NULL, NULL));
    assert_ok(attnd_sequence_detach(client, sequence, NULL));

    kill(daemon_.pid, SIGSTOP);
    waitpid(daemon_.pid, NULL, WUNTRACED);
    attnd_call *calls[3];
    attnd_sequence_info **all;
    options = named("undone");
    assert_ok(attnd_sequence_resume(client, cache, "kept", false, &sequence, NULL, &calls[0]));
    assert_ok(attnd_sequence_fork(client, sequence, &options, &fork, NULL, &calls[1]));
    assert_ok(attnd_cache_list_sequences(client, cache, &all, &calls[2]));
    for (int i = 0; i < COUNT_OF(calls); i++)
        attnd_call_free(calls[i]);
    kill(daemon_.pid, SIGCONT);

    assert_ok(attnd_cache_list_sequences(client, cache, &all, NULL));
    assert_string_equal(all[0]->name, "kept");
    assert_true(!all[0]->attached && !all[1]);
    free(all);
}

static void assert_invalid(attnd_code code, const char *words)
{
    assert_fails(code, ATTND_INVALID_ARGUMENT, words);
}

static void bad_arguments_are_named(void **state)
{
    (void)state;
    attnd_id sequence;
    attnd_id id;
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));
    attnd_sequence_options options = named("chat");
    options.lease = NAN;
    assert_invalid(attnd_sequence_open(client, cache, &options, &id, NULL, NULL), "lease is nan");
    options = named(NULL);
    options.token_count = 2;
    assert_invalid(attnd_sequence_open(client, cache, &options, &id, NULL, NULL), "tokens is NULL");
    options.tokens = (int64_t[]){1, 2};
    assert_invalid(attnd_sequence_fork(client, sequence, &options, &id, NULL, NULL),
                   "its source's");
    assert_invalid(attnd_sequence_resume(client, cache, NULL, false, &id, NULL, NULL), "name");
    assert_invalid(attnd_sequence_extend(client, sequence, 0, NULL, 1, NULL), "tokens is NULL");
    assert_invalid(attnd_sequence_reorder(client, &sequence, NULL, 1, NULL), "sources is NULL");
    assert_invalid(attnd_sequence_detach(client, sequence, NULL), "name");
    assert_invalid(attnd_sequence_get_info(client, sequence, &(attnd_sequence_info){0}, NULL),
                   "attnd_sequence_info.size is 0");

    int64_t count = 2;
    assert_invalid(attnd_step_begin(client, cache, NULL, NULL, 1, NULL, &id, NULL),
                   "sequences is NULL");
    assert_invalid(attnd_step_begin(client, cache, &sequence, NULL, 1, NULL, &id, NULL),
                   "counts is NULL");
    attnd_step_options tree = {sizeof tree, .idle_timeout = -1};
    assert_invalid(attnd_step_begin(client, cache, &sequence, &count, 1, &tree, &id, NULL),
                   "idle_timeout is -1");
    tree = (attnd_step_options){sizeof tree, .parents = (int64_t[]){-1}, .parent_count = 1};
    assert_invalid(attnd_step_begin(client, cache, &sequence, &count, 1, &tree, &id, NULL),
                   "parents");

    id = attend(sequence, NULL, (float[]){1, 2}, 2, (float[2]){0});
    attnd_paths keep = ATTND_PATHS_INIT;
    assert_invalid(attnd_step_commit_paths(client, id, NULL, NULL), "keep is NULL");
    assert_invalid(attnd_step_commit_paths(client, id, &keep, NULL), "sequences is 0");
    keep = (attnd_paths){sizeof keep, &count, 1, (int64_t[]){0}, 1};
    assert_invalid(attnd_step_commit_paths(client, id, &keep, NULL), "keep_counts[0] is 2");
    assert_ok(attnd_step_commit(client, id, NULL));

    attnd_cache_config config = config_of("other", &(attnd_layer){1, 8, 8}, 1);
    config.format = (attnd_kv_format)3;
    assert_invalid(attnd_cache_open(client, &config, &id, NULL), "format");
    config = config_of("other", NULL, 1);
    assert_invalid(attnd_cache_open(client, &config, &id, NULL), "layers is NULL");
}

#define WITH_CACHE(test) cmocka_unit_test_setup_teardown(test, start, stop)

static atomic_bool restarting;
static atomic_int answers;

// Returns NULL unless something other than the daemon's absence went wrong.
static void *work_through_restarts(void *wrong)
{
    while (restarting) {
        float *memory = attnd_alloc(client, 2 * sizeof(float));
        if (!memory)
            return wrong;
        memory[0] = 3, memory[1] = 0;
        attnd_attention attention = ATTND_ATTENTION_INIT;
        attention.q = attention.k = attention.v = attnd_packed(memory, ATTND_FLOAT32, 1, 1, 1);
        attention.out = attnd_packed(memory + 1, ATTND_FLOAT32, 1, 1, 1);
        attnd_cache_stats stats = ATTND_CACHE_STATS_INIT;
        bool ok = forward(client, &attention, NULL) == ATTND_OK &&
                  attnd_cache_get_stats(client, cache, &stats, NULL) == ATTND_OK;
        bool right = memory[1] == 3;
        attnd_free(memory);
        const attnd_error *error = attnd_last_error();
        if (ok ? !right : error->code != ATTND_UNAVAILABLE || !error->retryable)
            return wrong;
        answers += ok;
        usleep(ok ? 0 : 1000);
    }
    return NULL;
}

static void threads_go_on_through_restarts_and_old_sequences_are_lost(void **state)
{
    (void)state;
    attnd_id sequence;
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));
    restarting = true;
    pthread_t threads[3];
    for (int i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, work_through_restarts, "wrong"), 0);
    for (int restarts = 0; restarts < 6; restarts++) {
        test_daemon old = daemon_;
        kill(old.pid, restarts % 2 ? SIGKILL : SIGTERM);
        waitpid(old.pid, NULL, 0);
        close(old.lifeline);
        daemon_ = daemon_start("cpu", old.address);
        answers = 0;
        for (int tries = 0; tries < 20000 && answers < 20; tries++)
            usleep(1000);
        assert_true(answers >= 20);
    }
    restarting = false;
    for (int i = 0; i < COUNT_OF(threads); i++) {
        void *wrong;
        pthread_join(threads[i], &wrong);
        assert_null(wrong);
    }
    int64_t length;
    assert_fails(attnd_sequence_length(client, sequence, &length, NULL), ATTND_SEQUENCE_LOST,
                 "because the daemon has restarted");
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, &length, NULL));
}

static void steps_on_a_mapped_cache_can_be_sent_before_the_first_wait(void **state)
{
    (void)state;
    attnd_layer layer = {.kv_heads = 1, .head_dim = 1, .v_head_dim = 1, .latent = true};
    attnd_cache_config config = config_of("mapped", &layer, 1);
    config.mapping = ATTND_MAPPED;
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    assert_true(attnd_cache_is_mapped(client, cache));

    enum { STEPS = 9 };
    attnd_call *calls[1 + 3 * STEPS];
    attnd_call **next = calls;
    attnd_id sequence;
    attnd_id step;
    float out[STEPS];
    attnd_attention attention = ATTND_ATTENTION_INIT;
    attention.q = attnd_packed(&(float){0}, ATTND_FLOAT32, 1, 1, 1);
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, next++));
    float key;
    for (int i = 0; i < STEPS; i++) {
        key = (float)(2 * i);
        attention.k = attnd_packed(&key, ATTND_FLOAT32, 1, 1, 1);
        attention.out = attnd_packed(&out[i], ATTND_FLOAT32, 1, 1, 1);
        assert_ok(
            attnd_step_begin(client, cache, &sequence, &(int64_t){1}, 1, NULL, &step, next++));
        assert_ok(attnd_step_layer(client, step, 0, &attention, next));
        assert_null(*next++); // it has run here
        assert_ok(attnd_step_commit(client, step, next++));
    }
    // The commit is still on its way, and the pages will no longer be the step's.
    assert_fails(attnd_step_layer(client, step, 0, &attention, NULL), ATTND_INVALID_ARGUMENT,
                 "there is no step");
    for (next = calls; next < calls + COUNT_OF(calls); next++) {
        assert_ok(attnd_wait(*next, -1));
        attnd_call_free(*next);
    }
    for (int i = 0; i < STEPS; i++)
        assert_true(fabsf(out[i] - (float)i) < 1e-5F);
    attnd_trim(NULL, NULL);
}

static void structs_of_the_first_release_ask_for_nothing_new(void **state)
{
    (void)state;
    attnd_layer layer = {.kv_heads = 1, .head_dim = 1, .v_head_dim = 1, .latent = true};
    attnd_cache_config config = config_of("old", &layer, 1);
    config.size = 104;
    config.mapping = ATTND_MAPPED;
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    assert_false(attnd_cache_is_mapped(client, cache));

    attnd_id sequence;
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));
    attend(sequence, &(attnd_step_options){32, .token_count = 7}, (float[]){2}, 1, (float[1]){0});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_CACHE(keys_or_values_are_read_alone_and_without_blocking),
        WITH_CACHE(a_path_is_kept_named_and_found_again),
        WITH_CACHE(calls_that_are_given_up_are_undone_and_free_no_named_sequence),
        WITH_CACHE(bad_arguments_are_named),
        WITH_CACHE(steps_on_a_mapped_cache_can_be_sent_before_the_first_wait),
        WITH_CACHE(structs_of_the_first_release_ask_for_nothing_new),
        WITH_CACHE(threads_go_on_through_restarts_and_old_sequences_are_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
