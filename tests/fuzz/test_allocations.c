// Runs scripted scenarios through libattnd, against the embedded daemon, and fails the Nth
// allocation of either, for every N.
//
// One call may then fail, with a fitting error. If its connection survives, the same call must
// succeed at once; if not, the whole scenario must on a new one. Either way the results have the
// bits of an undisturbed run, the daemon passes its audit, and nothing has leaked.
#include <math.h>

#include "attn/cache/file.h"
#include "attnd.h"
#include "tests/fuzz/audit.h"
#include "tests/fuzz/embedded.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/resources.h"

#define DIM 8
#define MAX_TOKENS 16
#define LAYERS 2

typedef struct {
    const char *name;
    void (*play)(void);
    embedded_kind daemon;
    attnd_mapping mapping;
    int64_t max_tokens;
} scenario;

static struct {
    const scenario *scenario;
    int64_t nth;
    bool has_had_error;
} trial;

// One run of the scenario.
static struct {
    const char *cache_name;
    attnd_client *client, *second_client;
    attnd_id cache;
    float *shared_memory; // from attnd_alloc
    bool aborted;         // its remaining calls are left out
    uint64_t digest;      // of its results
} run;

static float inputs[4][MAX_TOKENS * 2 * (DIM + ATTND_SAVED_EXTRA)];

// ---- Calls that may fail ----

static _Noreturn void fail(int line, const char *message)
{
    fprintf(stderr, "in the scenario '%s', with allocation %ld failing:\n", trial.scenario->name,
            trial.nth);
    fuzz_fail(__FILE__, line, message);
}

static void expect_injected_failure(int line, const char *message)
{
    if (!allocation_has_failed() || trial.has_had_error)
        fail(line, message);
    trial.has_had_error = true;
}

static bool is_lost(attnd_client *client)
{
    return client && !attnd_is_connected(client);
}

// Whether to make the call again.
static bool must_repeat(attnd_code code, int line)
{
    if (code == ATTND_OK)
        return false;
    const char *message = attnd_last_error()->message;
    expect_injected_failure(line, message);
    run.aborted = is_lost(run.client) || is_lost(run.second_client);
    bool dropped = code == ATTND_UNAVAILABLE && (run.aborted || !run.client || !run.second_client);
    bool could_not_spill = code == ATTND_OUT_OF_PAGES && attnd_last_error()->retryable;
    if (code != ATTND_RESOURCE_EXHAUSTED && !dropped && !could_not_spill)
        fail(line, message);
    return !run.aborted;
}

#define DO(call)                                        \
    while (!run.aborted && must_repeat(call, __LINE__)) \
    (void)0

static void add_to_digest(const void *result, size_t bytes)
{
    run.digest = kv_checksum(result, (int64_t)bytes, run.digest);
}

static void connect_client(attnd_client **client)
{
    const embedded_paths *at = embedded_prepare();
    const address_text *address =
        trial.scenario->daemon == ON_LOOPBACK_TOO ? &at->tcp_address : &at->unix_address;
    attnd_options options = ATTND_OPTIONS_INIT;
    options.token = TOKEN_A;
    DO(attnd_connect(address->text, &options, client, NULL));
}

static void close_clients(void)
{
    attnd_close(run.client);
    attnd_close(run.second_client);
    attnd_trim(NULL, NULL); // the back end that has run mapped steps
    run.client = run.second_client = NULL;
}

static attnd_code allocate_shared(size_t bytes)
{
    run.shared_memory = attnd_alloc(run.client, bytes);
    return run.shared_memory ? ATTND_OK : attnd_last_error()->code;
}

static attnd_tensor packed(float *data, int64_t tokens, int64_t heads)
{
    return attnd_packed(data, ATTND_FLOAT32, tokens, heads, DIM);
}

static attnd_attention attention_into(float *out, int64_t tokens)
{
    attnd_attention attention = ATTND_ATTENTION_INIT;
    attention.q = packed(inputs[0], tokens, 2);
    attention.k = packed(inputs[1], tokens, 1);
    attention.v = packed(inputs[2], tokens, 1);
    attention.out = packed(out, tokens, 2);
    attention.causal = true;
    return attention;
}

static void open_cache(int64_t page_size)
{
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = run.cache_name;
    config.page_size = page_size;
    config.layers = (attnd_layer[LAYERS]){{1, DIM, DIM}, {1, DIM, DIM, .window = 6}};
    config.layer_count = LAYERS;
    config.max_tokens = trial.scenario->max_tokens;
    config.mapping = trial.scenario->mapping;
    DO(attnd_cache_open(run.client, &config, &run.cache, NULL));
}

static attnd_id open_sequence(const char *name, size_t known_tokens)
{
    attnd_sequence_options options = ATTND_SEQUENCE_OPTIONS_INIT;
    options.name = name;
    options.tokens = (int64_t[MAX_TOKENS]){0};
    options.token_count = known_tokens;
    attnd_id sequence = 0;
    DO(attnd_sequence_open(run.client, run.cache, &options, &sequence, NULL, NULL));
    return sequence;
}

static attnd_id begin_step(attnd_id sequence, int64_t tokens, const attnd_step_options *options)
{
    attnd_id step = 0;
    DO(attnd_step_begin(run.client, run.cache, &sequence, &tokens, 1, options, &step, NULL));
    return step;
}

static void run_layers(attnd_id step, int64_t tokens)
{
    float out[MAX_TOKENS * 2 * DIM] = {0};
    attnd_attention attention = attention_into(out, tokens);
    for (int layer = 0; layer < LAYERS; layer++) {
        DO(attnd_step_layer(run.client, step, layer, &attention, NULL));
        add_to_digest(out, sizeof out);
    }
}

static void advance(attnd_id sequence, int64_t tokens)
{
    attnd_id step = begin_step(sequence, tokens, NULL);
    run_layers(step, tokens);
    DO(attnd_step_commit(run.client, step, NULL));
}

// ---- The scenarios ----

static void training(void)
{
    int64_t bounds[] = {0, 2, 5};
    float results[5][5 * 2 * (DIM + ATTND_SAVED_EXTRA)] = {0};
    attnd_attention attention = attention_into(results[0], 5);
    attention.saved = attnd_packed(results[1], ATTND_FLOAT32, 5, 2, DIM + ATTND_SAVED_EXTRA);
    DO(attnd_forward(run.client, &attention, bounds, bounds, COUNT_OF(bounds), NULL));

    attnd_gradients gradients = ATTND_GRADIENTS_INIT;
    gradients.dout = packed(inputs[3], 5, 2);
    gradients.dq = packed(results[2], 5, 2);
    gradients.dk = packed(results[3], 5, 1);
    gradients.dv = packed(results[4], 5, 1);
    DO(attnd_backward(run.client, &attention, &gradients, bounds, bounds, COUNT_OF(bounds), NULL));
    add_to_digest(results, sizeof results);
}

static void regions_and_status(void)
{
    size_t bytes = sizeof(float[2 * DIM]);
    DO(allocate_shared(bytes));
    attnd_attention attention = attention_into(run.shared_memory, 1);
    attention.k = attention.v =
        (attnd_tensor){inputs[1], ATTND_FLOAT32, 4, {2, 4, 1, DIM}, {4L * DIM, DIM, DIM, 1}};
    attnd_pages pages = {sizeof pages, (int64_t[]){1, 0}, (int64_t[]){0}, (int64_t[]){7}, 1, 2};
    int64_t bounds[] = {0, 1};
    DO(attnd_forward_paged(run.client, &attention, bounds, &pages, NULL));
    if (!run.aborted)
        add_to_digest(run.shared_memory, bytes);

    attnd_call *abandoned = NULL;
    DO(attnd_forward_paged(run.client, &attention, bounds, &pages, &abandoned));
    attnd_call_free(abandoned);
    attnd_free(run.shared_memory);
    run.shared_memory = NULL;
    DO(attnd_trim(run.client, NULL));

    open_cache(4);
    char *json = NULL;
    DO(attnd_status_json(run.client, &json, NULL));
    free(json);
    DO(attnd_cache_drop(run.client, run.cache, NULL));
}

static void cache_eight_tokens(void)
{
    attnd_id first = open_sequence(NULL, 6);
    DO(attnd_sequence_extend(run.client, first, 6, (int64_t[]){0, 0, 0}, 3, NULL));
    advance(first, 8);
    DO(attnd_sequence_close(run.client, first, NULL));
}

// The daemon may do without sharing a prefix, so the second sequence computes whatever is missing.
static void match_eight_tokens(void)
{
    attnd_id second = open_sequence(NULL, 9);
    int64_t found = 0;
    DO(attnd_sequence_length(run.client, second, &found, NULL));
    if (found != 8 && !run.aborted) {
        expect_injected_failure(__LINE__, "the prefix was not found");
        uint64_t digest = run.digest;
        DO(attnd_sequence_truncate(run.client, second, 0, true, NULL));
        advance(second, 8);
        run.digest = digest;
    }
    advance(second, 1);

    int64_t *ids = NULL;
    size_t count = 0;
    DO(attnd_sequence_get_tokens(run.client, second, &ids, &count, NULL));
    add_to_digest(&count, sizeof count);
    free(ids);
}

static void prefixes(void)
{
    open_cache(4);
    cache_eight_tokens();
    match_eight_tokens();
}

// The prefix is evicted to memory, and an offloaded sequence pushes a part of it on to the disk.
static void spilled_prefixes(void)
{
    open_cache(4);
    cache_eight_tokens();
    attnd_id other = open_sequence(NULL, 0);
    DO(attnd_sequence_reserve(run.client, other, trial.scenario->max_tokens, NULL));
    advance(other, MAX_TOKENS);
    DO(attnd_sequence_offload(run.client, other, NULL));
    attnd_cache_stats stats = ATTND_CACHE_STATS_INIT;
    DO(attnd_cache_get_stats(run.client, run.cache, &stats, NULL));
    REQUIRE(stats.pages_spilled == 4 || allocation_has_failed());
    match_eight_tokens();
}

static void forks(void)
{
    open_cache(4);
    attnd_id beams[2] = {open_sequence(NULL, 6)};
    advance(beams[0], 6);
    DO(attnd_sequence_fork(run.client, beams[0], NULL, &beams[1], NULL, NULL));
    DO(attnd_sequence_extend(run.client, beams[1], 6, (int64_t[]){7}, 1, NULL));
    DO(attnd_sequence_reserve(run.client, beams[1], 5, NULL));
    advance(beams[1], 3);
    DO(attnd_sequence_reorder(run.client, beams, (int64_t[]){1, 0}, 2, NULL));
    DO(attnd_sequence_truncate(run.client, beams[0], 8, false, NULL));
    attnd_id step = begin_step(beams[0], 1, NULL);
    run_layers(step, 1);
    DO(attnd_step_abort(run.client, step, NULL));
}

// False if the commit has failed so late that the step is aborted.
static bool speculate(attnd_id sequence)
{
    attnd_step_options tree = {sizeof tree, .parents = (int64_t[]){-1, -1, 1, 0, 2}, 5};
    attnd_id step = begin_step(sequence, 5, &tree);
    run_layers(step, 5);
    attnd_paths keep = {sizeof keep, (int64_t[]){3}, 1, (int64_t[]){1, 2, 4}, 3};
    while (!run.aborted &&
           must_repeat(attnd_step_commit_paths(run.client, step, &keep, NULL), __LINE__))
        if (strstr(attnd_last_error()->message, "the step is aborted"))
            return false;
    return true;
}

static void trees(void)
{
    open_cache(4);
    attnd_id sequence = open_sequence(NULL, 0);
    while (!speculate(sequence))
        run.digest = 0;
    advance(sequence, 1);
}

// With pages this large the daemon has room for one sequence, so each step spills the other.
static void spills(void)
{
    open_cache(256);
    attnd_id first = open_sequence(NULL, 0);
    attnd_id second = open_sequence(NULL, 0);
    advance(first, MAX_TOKENS);
    advance(second, MAX_TOKENS);
    DO(attnd_sequence_offload(run.client, second, NULL));
    advance(first, 1);
}

static void reads(void)
{
    open_cache(4);
    attnd_id sequence = open_sequence(NULL, 0);
    advance(sequence, 7);
    for (int offloaded = 0; offloaded < 2; offloaded++) {
        float results[2][5 * DIM] = {0};
        attnd_tensor k = packed(results[0], 5, 1);
        attnd_tensor v = packed(results[1], 5, 1);
        DO(attnd_sequence_read(run.client, sequence, 1, 2, 7, &k, &v, NULL, NULL));
        add_to_digest(results, sizeof results);
        DO(attnd_sequence_offload(run.client, sequence, NULL));
    }
}

static void takeovers(void)
{
    open_cache(4);
    attnd_id sequence = open_sequence("chat", 0);
    advance(sequence, 5);
    begin_step(sequence, 1, NULL);
    connect_client(&run.second_client);
    DO(attnd_sequence_resume(run.second_client, run.cache, "chat", true, &sequence, NULL, NULL));
    DO(attnd_sequence_detach(run.second_client, sequence, NULL));
    DO(attnd_sequence_resume(run.client, run.cache, "chat", false, &sequence, NULL, NULL));
    advance(sequence, 1);
}

static void restart_daemon(void)
{
    fault why;
    if (!embedded_stop(&why))
        expect_injected_failure(__LINE__, why.message);
    while (!embedded_start(trial.scenario->daemon, &why))
        expect_injected_failure(__LINE__, why.message);
}

// The client connects again by itself, and opens the cache again.
static void reconnecting(void)
{
    open_cache(4);
    restart_daemon();
    advance(open_sequence(NULL, 0), 1);
}

static void restart_both(void)
{
    if (run.aborted)
        return;
    close_clients();
    restart_daemon();
    connect_client(&run.client);
    open_cache(2);
}

static bool has_named_sequence(void)
{
    attnd_sequence_info **named = NULL;
    DO(attnd_cache_list_sequences(run.client, run.cache, &named, NULL));
    bool any = named && *named;
    free(named);
    return any;
}

// A snapshot that cannot be read is left alone, so the next start finds it.
static void snapshots(void)
{
    open_cache(4);
    attnd_id sequence = open_sequence("chat", 9);
    advance(sequence, 9);
    DO(attnd_sequence_save(run.client, sequence, NULL));
    // That changes nothing that matters here, but the stop must save it again.
    DO(attnd_sequence_extend(run.client, sequence, 9, (int64_t[]){0}, 1, NULL));
    restart_both();
    if (!has_named_sequence() && !run.aborted) {
        expect_injected_failure(__LINE__, "the snapshot was not restored");
        restart_both();
    }
    DO(attnd_sequence_resume(run.client, run.cache, "chat", false, &sequence, NULL, NULL));
    advance(sequence, 1);
    DO(attnd_sequence_close(run.client, sequence, NULL));
}

static const scenario scenarios[] = {
    {"training", training},
    {"training over TCP", training, ON_LOOPBACK_TOO},
    {"regions and status", regions_and_status, WITH_TENANTS},
    {"prefixes", prefixes},
    {"spilled prefixes", spilled_prefixes, .max_tokens = MAX_TOKENS},
    {"forks", forks},
    {"trees", trees},
    {"spills", spills},
    {"reads", reads},
    {"takeovers", takeovers},
    {"reconnecting", reconnecting},
    {"snapshots", snapshots, WITH_TENANTS},
    {"mapped forks", forks, .mapping = ATTND_MAPPED},
    {"mapped trees", trees, .mapping = ATTND_MAPPED},
    {"mapped takeovers", takeovers, .mapping = ATTND_MAPPED},
};

// ---- The trials ----

static void play(const char *cache_name)
{
    memset(&run, 0, sizeof run);
    run.cache_name = cache_name;
    connect_client(&run.client);
    trial.scenario->play();
    attnd_free(run.shared_memory);
    close_clients();
}

// Leaves the results in `run`. False if the scenario has fewer allocations.
static bool try_failing(const scenario *s, int64_t nth)
{
    trial = (__typeof__(trial)){s, nth};
    resource_usage before = resource_usage_now();
    fault why;
    REQUIRE_OK(embedded_start(s->daemon, &why));
    allocation_fail(nth);
    play("first");
    bool reached = allocation_has_failed();
    allocation_fail(0);

    audit_daemon();
    if (run.aborted)
        play("second");
    REQUIRE_OK(embedded_stop(&why));
    embedded_delete_snapshots();
    require_no_leaks(before);
    return reached;
}

int main(void)
{
    embedded_prepare();
    for (int i = 0; i < COUNT_OF(inputs); i++)
        for (int j = 0; j < COUNT_OF(inputs[i]); j++)
            inputs[i][j] = sinf((float)(i + 7 * j));

    for (const scenario *s = scenarios; s < scenarios + COUNT_OF(scenarios); s++) {
        try_failing(s, 0);
        uint64_t expected = run.digest;
        int64_t errors = 0;
        int64_t nth = 1;
        for (; try_failing(s, nth); nth++) {
            if (run.digest != expected)
                fail(__LINE__, "the results differ from an undisturbed run's");
            errors += trial.has_had_error;
        }
        REQUIRE(errors > 0);
        fprintf(stderr, "%s: %ld allocations, of which %ld caused an error\n", s->name, nth - 1,
                errors);
    }
    return 0;
}
