#include "tests/fuzz/audit.h"

#include <unistd.h>

#include "base/clock.h"
#include "server/store/store.h"
#include "tests/fuzz/embedded.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/resources.h"

static const Attnd__Reply *require_ok(const Attnd__Reply *reply)
{
    if (is_error(reply))
        fuzz_fail(__FILE__, __LINE__, reply->error->message);
    return reply;
}

static const Attnd__Status *status_of(peer *auditor)
{
    return require_ok(CALL(auditor, GetStatus, GET_STATUS, get_status, ))->status;
}

// A client is gone only once its jobs have stopped.
static void await_other_clients_gone(peer *auditor)
{
    int64_t deadline_ns = clock_after(TIMEOUT_MS, NS_PER_MS);
    while (status_of(auditor)->clients > 1) {
        REQUIRE(clock_now_ns() < deadline_ns);
        usleep(200);
    }
}

static void close_named_sequences(peer *auditor, uint64_t cache)
{
    for (;;) {
        const Attnd__SequenceList *named =
            require_ok(CALL(auditor, ListSequences, LIST_SEQUENCES, list_sequences, .cache = cache))
                ->sequences;
        if (named->n_sequences == 0)
            return;
        const Attnd__Reply *resumed =
            CALL(auditor, ResumeSequence, RESUME_SEQUENCE, resume_sequence, .sequence = 1,
                 .cache = cache, .name = named->sequences[0]->name);
        if (is_error(resumed)) // its lease has just run out
            REQUIRE(resumed->error->code == ATTND__ERROR__CODE__SEQUENCE_LOST);
        else
            require_ok(CALL(auditor, CloseSequence, CLOSE_SEQUENCE, close_sequence, .sequence = 1));
    }
}

static const Attnd__CacheStats *stats_of(peer *owner, uint64_t cache)
{
    return require_ok(CALL(owner, GetCacheStats, GET_CACHE_STATS, get_cache_stats, .cache = cache))
        ->cache;
}

static void drop_cache(const char *tenant_name, uint64_t cache)
{
    peer owner;
    peer_hello(&owner, *tenant_name == 'a' ? TOKEN_A : TOKEN_B);
    close_named_sequences(&owner, cache);
    const Attnd__CacheStats *stats = stats_of(&owner, cache);
    // A mapped step ends only when the daemon sees its lifeline close.
    for (int64_t deadline_ns = clock_after(TIMEOUT_MS, NS_PER_MS);
         stats->mapped && stats->sequences > 0 && clock_now_ns() < deadline_ns; usleep(200))
        stats = stats_of(&owner, cache);
    REQUIRE(stats->sequences == 0 && stats->sequences_offloaded == 0 && stats->tokens == 0);
    REQUIRE(stats->pages_used == 0 && stats->bytes_used == 0);
    require_ok(CALL(&owner, DropCache, DROP_CACHE, drop_cache, .cache = cache));
    peer_close(&owner);
}

void audit_daemon(void)
{
    peer auditor;
    peer_hello(&auditor, OPERATOR_TOKEN);
    await_other_clients_gone(&auditor);
    const Attnd__Status *status = auditor.reply->status;
    for (; status->n_caches > 0; status = status_of(&auditor))
        drop_cache(status->caches[0]->tenant, status->caches[0]->id);
    REQUIRE(status->regions == 0 && status->region_bytes == 0);
    REQUIRE(status->devices[0]->jobs == 0 && status->devices[0]->kv_bytes_taken == 0);
    for (size_t i = 0; i < status->n_tenants; i++) {
        const Attnd__TenantStatus *each = status->tenants[i];
        REQUIRE(each->caches == 0 && each->kv_bytes_taken == 0 && each->spill_bytes_taken == 0);
        REQUIRE(each->spilled_prefix_bytes == 0);
    }
    peer_close(&auditor);
}

// No request shows these counts. One that had drifted would in time refuse honest clients.
WRAP(void, store_destroy, cache_store *store)
{
    __real_store_destroy(store);
    for (int limit = 0; limit < LIMIT_SHARED_COUNT; limit++)
        if (store->limits[limit].used != 0)
            fuzz_fail(__FILE__, __LINE__, store->limits[limit].name);
    const spill_space *offloads = &store->offloads;
    REQUIRE(offloads->memory.taken == 0 && offloads->memory.files == 0);
    REQUIRE(offloads->disk.taken == 0 && offloads->disk.files == 0 && offloads->writes == 0);
    REQUIRE(offloads->memory.prefix_bytes == 0 && offloads->disk.prefix_bytes == 0);
}
