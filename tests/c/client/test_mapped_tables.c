// A mapped cache's memory at both ends: the daemon's segments, and what a worker accepts as a page.
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "attn/cpu/segments.h"
#include "client/c/mapped/tables.h"
#include "proto/lifeline.h"
#include "tests/c/support/fixtures.h"

#define PAGE_BYTES ((int64_t)256)

static attn_backend host = {.segments = &cpu_segments};

static void slabs_never_overlap_and_their_addresses_are_reused(void **state)
{
    (void)state;
    kv_segments set = {&host};
    struct {
        char *memory;
        int64_t address, bytes;
    } slabs[24] = {0};
    for (int64_t turn = 0; turn < 3000; turn++) {
        __typeof__(*slabs) *slab = &slabs[random_between(0, COUNT_OF(slabs) - 1)];
        if (slab->memory)
            kv_segments_release(&set, slab->address, slab->bytes);
        slab->bytes = random_between(1, turn % 3 ? 100 * KIB : 8 * MIB);
        assert_succeeds(slab->memory =
                            kv_segments_allocate(&set, slab->bytes, &slab->address, &why));
        assert_int_equal(slab->memory[0] | slab->memory[slab->bytes - 1], 0);
        slab->memory[0] = slab->memory[slab->bytes - 1] = 1;
        for (__typeof__(slab) other = slabs; other < slabs + COUNT_OF(slabs); other++)
            assert_true(other == slab || other->address >= slab->address + slab->bytes ||
                        slab->address >= other->address + other->bytes);
    }
    for (int i = 0; i < COUNT_OF(slabs); i++)
        kv_segments_release(&set, slabs[i].address, slabs[i].bytes);
    assert_int_equal(set.hole_count, set.count);
    assert_in_range(set.at[set.count - 1].address, 1, COUNT_OF(slabs) * 8 * MIB);
    kv_segments_destroy(&set);
}

// For a step of one token after 9, in pages of 4 with a window of 4, which needs pages 1 and 2.
static bool accepts(mapped_cache *cache, int64_t first, int64_t unchanged, const int64_t *pages,
                    size_t count)
{
    Attnd__StepTables wire = {.lengths = &(int64_t){9},
                              .firsts = &first,
                              .unchanged = &unchanged,
                              .pages = (int64_t *)pages,
                              .n_pages = count};
    mapped_tables *tables = mapped_tables_create(1);
    bool accepted = mapped_tables_update(tables, cache, &wire, 0, 1, &(size_t){0});
    mapped_tables_release(tables);
    return accepted;
}

static void a_worker_takes_only_tables_that_cover_the_step_with_mapped_pages(void **state)
{
    (void)state;
    Attnd__LayerShape *layer =
        &(Attnd__LayerShape){.kv_heads = 1, .head_dim = 8, .v_head_dim = 8, .window = 4};
    Attnd__OpenCache open = {
        .dtype = ATTND__DTYPE__FLOAT32, .page_size = 4, .n_layers = 1, .layers = &layer};
    mapped_cache cache;
    int lifeline = mapped_cache_init(&cache, &open, (local_gpu){0});
    attn_segment segment = {.bytes = 2 * MIB};
    assert_succeeds(cpu_segments.create(&host, &segment, &why));
    int64_t end = segment.bytes;
    assert_true(lifeline_send(lifeline, (segment_notice){0, end}, segment.descriptor));
    // This one claims more than its file has.
    assert_true(lifeline_send(lifeline, (segment_notice){end, 2 * end}, segment.descriptor));

    assert_true(accepts(&cache, 1, 0, (int64_t[]){0, end - PAGE_BYTES}, 2));
    const int64_t bad[] = {end - PAGE_BYTES + 64, end, -PAGE_BYTES, 1, INT64_MAX - 63, INT64_MIN};
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_false(accepts(&cache, 1, 0, (int64_t[]){0, bad[i]}, 2));
    assert_false(accepts(&cache, 1, 0, (int64_t[]){0}, 1)); // it ends too soon
    assert_false(accepts(&cache, 2, 0, (int64_t[]){0}, 1)); // it starts inside the window
    assert_false(accepts(&cache, 1, 1, (int64_t[]){0}, 1)); // the worker has no earlier page

    mapped_cache_destroy(&cache);
    cpu_segments.destroy(&host, &segment);
    close(lifeline);
}

static rlim_t address_space_bytes(void)
{
    char pages[32] = "";
    FILE *statm = fopen("/proc/self/statm", "re");
    require(statm && fgets(pages, sizeof pages, statm) && fclose(statm) == 0);
    return strtoul(pages, NULL, 10) * (rlim_t)getpagesize();
}

static void a_segment_that_could_not_be_mapped_is_mapped_once_the_shortage_has_passed(void **state)
{
    (void)state;
    Attnd__LayerShape *layer = &(Attnd__LayerShape){.kv_heads = 1, .head_dim = 8, .v_head_dim = 8};
    Attnd__OpenCache open = {
        .dtype = ATTND__DTYPE__FLOAT32, .page_size = 4, .n_layers = 1, .layers = &layer};
    mapped_cache cache;
    int lifeline = mapped_cache_init(&cache, &open, (local_gpu){0});
    attn_segment segment = {.bytes = GIB};
    assert_succeeds(cpu_segments.create(&host, &segment, &why));
    segment.memory[0] = 7;

    const int resources[] = {RLIMIT_NOFILE, RLIMIT_AS};
    for (int i = 0; i < COUNT_OF(resources); i++) {
        int64_t address = i * segment.bytes;
        assert_true(
            lifeline_send(lifeline, (segment_notice){address, segment.bytes}, segment.descriptor));
        struct rlimit usual;
        require(getrlimit(resources[i], &usual) == 0);
        rlim_t limit = resources[i] == RLIMIT_AS ? address_space_bytes() + GIB / 2 : 0;
        require(setrlimit(resources[i], &(struct rlimit){limit, usual.rlim_max}) == 0);
        const char *page = mapped_cache_page(&cache, 0, address);
        require(setrlimit(resources[i], &usual) == 0);
        assert_null(page);
        require(page = mapped_cache_page(&cache, 0, address));
        assert_int_equal(page[0], 7);
    }
    mapped_cache_destroy(&cache);
    cpu_segments.destroy(&host, &segment);
    close(lifeline);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slabs_never_overlap_and_their_addresses_are_reused),
        cmocka_unit_test(a_worker_takes_only_tables_that_cover_the_step_with_mapped_pages),
        cmocka_unit_test(a_segment_that_could_not_be_mapped_is_mapped_once_the_shortage_has_passed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
