// `attnd status`: shows a running daemon's status, once or, with --watch, at every interval.
#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/command.h"
#include "client/c/status.h"
#include "proto/fields.h"

#define DEFAULT_INTERVAL 1

typedef struct {
    const char *address; // or NULL
    bool json, watch;
    double interval; // in seconds
    int64_t count;   // of views; 0 for no end
} status_options;

#define AT(field) offsetof(status_options, field)

static const option options[] = {
    {"address", "ADDRESS", NULL, parse_text, AT(address), FOR_STATUS, ADDRESS_HELP},
    {"json", NULL, NULL, parse_switch, AT(json), FOR_STATUS,
     "Print one JSON object, or with --watch one line for each view."},
    {"watch", NULL, NULL, parse_switch, AT(watch), FOR_STATUS,
     "Keep showing it, with rates, latencies and the busiest clients."},
    {"interval", "SECONDS", NULL, parse_seconds, AT(interval), FOR_STATUS,
     "Between the views of --watch. The default is 1."},
    {"count", "N", NULL, parse_count, AT(count), FOR_STATUS, "End --watch after this many views."},
    {NULL},
};

// ---- A status as text ----

// U+2028 to U+202E and U+2066 to U+2069, which break a line or reorder the rest of it.
static bool reorders_text(const unsigned char *c)
{
    return c[0] == 0xe2 && ((c[1] == 0x80 && c[2] >= 0xa8 && c[2] <= 0xae) ||
                            (c[1] == 0x81 && c[2] >= 0xa6 && c[2] <= 0xa9));
}

static void sanitize_text(char *text)
{
    while (*text) {
        int bytes = reorders_text((unsigned char *)text) ? 0 : text_printable_bytes(text);
        if (bytes == 0)
            *text = '?';
        text += bytes ? bytes : 1;
    }
}

// Replaces with '?' each byte of the message's strings that could control a terminal.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the schema, which is not recursive
static void sanitize_message(ProtobufCMessage *message)
{
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        field_values values = field_read(message, field);
        for (size_t j = 0; j < values.count; j++) {
            if (field->type == PROTOBUF_C_TYPE_MESSAGE)
                sanitize_message(((ProtobufCMessage *const *)values.at)[j]);
            else if (field->type == PROTOBUF_C_TYPE_STRING)
                sanitize_text(((char *const *)values.at)[j]);
        }
    }
}

typedef struct {
    char text[(size_t)3 * MAX_NAME_BYTES + sizeof "/ ()"];
} cache_label;

static cache_label label_cache(const Attnd__CacheStats *cache)
{
    cache_label label;
    snprintf(label.text, sizeof label.text, *cache->model ? "%s%s%s (%s)" : "%s%s%s", cache->tenant,
             *cache->tenant ? "/" : "", cache->name, cache->model);
    return label;
}

static void print_caches(FILE *to, const Attnd__Status *status)
{
    bool show_device = status->n_devices > 1;
    int width = (int)strlen("CACHE");
    for (size_t i = 0; i < status->n_caches; i++)
        width = (int)max64(width, (int64_t)strlen(label_cache(status->caches[i]).text));
    fprintf(to, "\n%-*s  %9s  %10s  %10s  %10s  %10s  %9s  %9s  %9s  %13s%s\n", width, "CACHE",
            "SEQUENCES", "TOKENS", "PAGES USED", "PAGES FREE", "MEMORY", "EVICTABLE", "SPILLED",
            "OFFLOADED", "PREFIX TOKENS", show_device ? "  DEVICE" : "");
    for (size_t i = 0; i < status->n_caches; i++) {
        const Attnd__CacheStats *cache = status->caches[i];
        fprintf(to, "%-*s  %9ld  %10ld  %10ld  %10ld  %10s  %9ld  %9ld  %9ld  %13ld%s%s\n", width,
                label_cache(cache).text, cache->sequences, cache->tokens, cache->pages_used,
                cache->pages_free, format_size(cache->bytes_used).text, cache->pages_evictable,
                cache->pages_spilled, cache->sequences_offloaded, cache->prefix_tokens,
                show_device ? "  " : "", show_device ? cache->device : "");
    }
}

static void print_tenants(FILE *to, const Attnd__Status *status)
{
    int width = (int)strlen("TENANT");
    for (size_t i = 0; i < status->n_tenants; i++)
        width = (int)max64(width, (int64_t)strlen(status->tenants[i]->name));
    fprintf(to, "\n%-*s  %7s  %6s  %10s  %10s  %10s  %11s\n", width, "TENANT", "CLIENTS", "CACHES",
            "KV MEMORY", "KV QUOTA", "SPILLED", "SPILL QUOTA");
    for (size_t i = 0; i < status->n_tenants; i++) {
        const Attnd__TenantStatus *row = status->tenants[i];
        fprintf(to, "%-*s  %7ld  %6ld  %10s  %10s  %10s  %11s\n", width, row->name, row->clients,
                row->caches, format_size(row->kv_bytes_taken).text,
                format_size(row->kv_bytes_limit).text,
                format_size(row->spill_bytes_taken + row->spilled_prefix_bytes).text,
                format_size(row->spill_bytes_limit).text);
    }
}

static void print_ranks(FILE *to, const Attnd__DeviceStatus *group)
{
    int width = (int)strlen("GPU");
    for (size_t i = 0; i < group->n_ranks; i++)
        width = (int)max64(width, (int64_t)strlen(group->ranks[i]->name));
    fprintf(to, "  layout %s, over %zu rank%s\n\n", group->layout, group->n_ranks,
            group->n_ranks == 1 ? "" : "s");
    fprintf(to, "RANK  %-*s  HEALTH  %8s  %10s  %10s  %10s  %10s  %10s  %10s\n", width, "GPU",
            "SILENT", "MEMORY", "FREE", "KV MEMORY", "SENT", "RECEIVED", "KERNELS");
    for (size_t i = 0; i < group->n_ranks; i++) {
        const Attnd__RankStatus *rank = group->ranks[i];
        fprintf(to, "%4zu  %-*s  %-6s  %6.1f s  %10s  %10s  %10s  %10s  %10s  %8.3f s\n", i, width,
                rank->name, rank->health, (double)rank->silent_ms / 1e3,
                format_size(rank->memory_bytes).text, format_size(rank->free_bytes).text,
                format_size(rank->kv_bytes_taken).text, format_size(rank->sent_bytes).text,
                format_size(rank->received_bytes).text, (double)rank->kernel_ns / 1e9);
    }
}

// The process and its devices.
static void print_summary(FILE *to, const Attnd__Status *status)
{
    fprintf(to, "attnd %s, pid %ld, up %ld s\n", status->version, status->pid,
            status->uptime_seconds);
    fprintf(to, "clients: %ld with this one, sharing %ld regions (%s)\n", status->clients,
            status->regions, format_size(status->region_bytes).text);
    fprintf(to, "requests: %ld, of which %ld failed\n", status->requests, status->errors);
    for (size_t i = 0; i < status->n_devices; i++) {
        const Attnd__DeviceStatus *device = status->devices[i];
        fprintf(to, "%s: %s kernels, %ld threads, %ld jobs, KV memory %s of %s\n", device->name,
                device->kernels, device->threads, device->jobs,
                format_size(device->kv_bytes_taken).text, format_size(device->kv_bytes_limit).text);
        fprintf(to, "  %ld launches, %ld jobs joined, %ld preemptions\n", device->launches,
                device->joined_jobs, device->preemptions);
        if (device->slow_host_tensors || device->slow_unaligned || device->slow_tensor_map_refused)
            fprintf(to, "  slow paths: %ld host_tensors, %ld unaligned, %ld tensor_map_refused\n",
                    device->slow_host_tensors, device->slow_unaligned,
                    device->slow_tensor_map_refused);
        if (device->n_ranks > 0)
            print_ranks(to, device);
        else if (*device->uuid)
            fprintf(to, "  %s with %s, whose kernels have run for %.3f s\n", device->uuid,
                    format_size(device->memory_bytes).text, (double)device->kernel_ns / 1e9);
    }
}

// Tenants, caches and refused snapshots, if there are any.
static void print_tables(FILE *to, const Attnd__Status *status)
{
    if (status->n_tenants > 0)
        print_tenants(to, status);
    if (status->n_caches > 0)
        print_caches(to, status);
    for (size_t i = 0; i < status->n_refused_snapshots; i++)
        fprintf(to, "%srefused snapshot: %s\n", i ? "" : "\n", status->refused_snapshots[i]);
}

static bool print_json(const Attnd__Status *status, fault *why)
{
    char *json = json_from_message(&status->base);
    if (!json)
        return NO_MEMORY(why, "the status");
    puts(json);
    free(json);
    return true;
}

// ---- Rates and latencies between two statuses ----

#define SHOWN_CLIENTS 20

static double seconds_between(const Attnd__Activity *now, const Attnd__Activity *before)
{
    return (double)(now->uptime_ns - before->uptime_ns) / NS_PER_S;
}

static const Attnd__KindActivity *find_kind(const Attnd__Activity *activity, const char *name)
{
    static const Attnd__KindActivity none = ATTND__KIND_ACTIVITY__INIT;
    for (size_t i = 0; i < activity->n_kinds; i++)
        if (strcmp(activity->kinds[i]->kind, name) == 0)
            return activity->kinds[i];
    return &none;
}

static double bucket(const Attnd__KindActivity *kind, size_t i)
{
    return i < kind->n_latency_counts ? (double)kind->latency_counts[i] : 0;
}

// Interpolates linearly within a bucket. Past the last bound, the result is that bound.
static short_text quantile(const Attnd__Activity *now, const Attnd__KindActivity *kind,
                           const Attnd__KindActivity *earlier, double fraction)
{
    double rank = fraction * (double)(kind->requests - earlier->requests);
    double low = 0;
    for (size_t i = 0; i < now->n_latency_bounds_ns && rank > 0; i++) {
        double count = bucket(kind, i) - bucket(earlier, i);
        double high = (double)now->latency_bounds_ns[i];
        if (rank <= count)
            return format_duration(low + (high - low) * rank / count);
        rank -= count;
        low = high;
    }
    return format_duration(rank > 0 ? low : NAN);
}

// A kind of request keeps its row while it is idle, so that the rows below do not jump.
static void print_requests(FILE *to, const Attnd__Activity *now, const Attnd__Activity *before)
{
    double seconds = seconds_between(now, before);
    fprintf(to, "\n%-17s  %10s  %8s  %8s  %8s  %8s  %8s  %12s\n", "REQUEST", "PER SECOND",
            "ERRORS/S", "MEAN", "P50", "P90", "P99", "TOTAL");
    for (size_t i = 0; i < now->n_kinds; i++) {
        const Attnd__KindActivity *kind = now->kinds[i];
        const Attnd__KindActivity *earlier = find_kind(before, kind->kind);
        double requests = (double)(kind->requests - earlier->requests);
        fprintf(to, "%-17s  %10.1f  %8.1f  %8s  %8s  %8s  %8s  %12ld\n", kind->kind,
                requests / seconds, (double)(kind->errors - earlier->errors) / seconds,
                format_duration((double)(kind->latency_ns - earlier->latency_ns) / requests).text,
                quantile(now, kind, earlier, 0.5).text, quantile(now, kind, earlier, 0.9).text,
                quantile(now, kind, earlier, 0.99).text, kind->requests);
    }
}

typedef struct {
    const Attnd__ClientActivity *client;
    int64_t requests, errors; // in the interval
} client_row;

static bool is_busier(client_row a, client_row b)
{
    return a.requests != b.requests ? a.requests > b.requests : a.client->jobs > b.client->jobs;
}

// Returns how many rows it has filled, the busiest first. Both lists are in order of connection.
static int64_t find_busiest(const Attnd__Activity *now, const Attnd__Activity *before,
                            client_row rows[SHOWN_CLIENTS + 1])
{
    int64_t count = 0;
    size_t old = 0;
    for (size_t i = 0; i < now->n_clients; i++) {
        const Attnd__ClientActivity *client = now->clients[i];
        client_row row = {client, client->requests, client->errors};
        while (old < before->n_clients && before->clients[old]->connected_ns < client->connected_ns)
            old++;
        if (old < before->n_clients && before->clients[old]->connected_ns == client->connected_ns) {
            row.requests -= before->clients[old]->requests;
            row.errors -= before->clients[old++]->errors;
        }
        int64_t place = count;
        for (; place > 0 && is_busier(row, rows[place - 1]); place--)
            rows[place] = rows[place - 1];
        rows[place] = row;
        count = min64(count + 1, SHOWN_CLIENTS);
    }
    return count;
}

static void print_clients(FILE *to, const Attnd__Activity *now, const Attnd__Activity *before)
{
    double seconds = seconds_between(now, before);
    client_row rows[SHOWN_CLIENTS + 1];
    int64_t count = find_busiest(now, before, rows);
    int width = (int)strlen("CLIENT");
    bool tenants = false;
    for (const client_row *row = rows; row < rows + count; row++) {
        width = (int)max64(width, (int64_t)strlen(row->client->peer));
        tenants |= *row->client->tenant != '\0';
    }
    fprintf(to, "\n%-*s  %9s  %10s  %8s  %4s  %9s  %10s%s\n", width, "CLIENT", "CONNECTED",
            "REQUESTS/S", "ERRORS/S", "JOBS", "SEQUENCES", "REGIONS", tenants ? "  TENANT" : "");
    for (const client_row *row = rows; row < rows + count; row++) {
        const Attnd__ClientActivity *client = row->client;
        fprintf(to, "%-*s  %7ld s  %10.1f  %8.1f  %4ld  %9ld  %10s%s%s\n", width, client->peer,
                (now->uptime_ns - client->connected_ns) / NS_PER_S, (double)row->requests / seconds,
                (double)row->errors / seconds, client->jobs, client->sequences,
                format_size(client->region_bytes).text, tenants ? "  " : "", client->tenant);
    }
    if (now->n_clients > (size_t)count)
        fputs("and others that are less busy\n", to);
}

// ---- The screen ----

// On a terminal, each frame is drawn over the last. Elsewhere frames follow each other as plain
// text. A signal that ends or suspends the process restores the terminal first.

// The alternate screen, without a cursor, and without wrapping of long lines; and back.
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[?7h\033[?25h\033[?1049l"
#define HOME "\033[H"
#define CLEAR_LINE "\033[K"
#define CLEAR_BELOW "\033[J"

static const int handled_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP};

static bool in_place, has_shown;
static sigset_t handled_set;

// Safe in a signal handler.
static bool put(const char *sequence)
{
    return write(STDOUT_FILENO, sequence, strlen(sequence)) >= 0;
}

static void on_signal(int number)
{
    int saved = errno;
    put(LEAVE);
    if (number == SIGTSTP) {
        raise(SIGSTOP);
        put(ENTER);
    } else {
        signal(number, SIG_DFL);
        raise(number); // which is delivered once this returns
    }
    errno = saved;
}

static void screen_open(void)
{
    const char *kind = getenv("TERM");
    in_place = isatty(STDOUT_FILENO) && kind && *kind && strcmp(kind, "dumb") != 0;
    if (!in_place)
        return;
    sigemptyset(&handled_set);
    for (int i = 0; i < COUNT_OF(handled_signals); i++)
        sigaddset(&handled_set, handled_signals[i]);
    struct sigaction action = {.sa_handler = on_signal, .sa_mask = handled_set};
    for (int i = 0; i < COUNT_OF(handled_signals); i++)
        sigaction(handled_signals[i], &action, NULL);
    put(ENTER);
}

static void screen_close(void)
{
    if (!in_place)
        return;
    put(LEAVE);
    for (int i = 0; i < COUNT_OF(handled_signals); i++)
        signal(handled_signals[i], SIG_DFL);
}

// The last row stays empty, or its newline would scroll. Signals are blocked meanwhile, since their
// handler leaves the alternate screen.
static void draw(const char *frame)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    sigset_t before;
    sigprocmask(SIG_BLOCK, &handled_set, &before);
    fputs(HOME, stdout);
    for (int row = 1; *frame && row != size.ws_row; row++) {
        int length = (int)strcspn(frame, "\n") + 1;
        printf(CLEAR_LINE "%.*s", length, frame);
        frame += length;
    }
    fputs(CLEAR_BELOW, stdout);
    fflush(stdout);
    sigprocmask(SIG_SETMASK, &before, NULL);
}

static bool screen_show(const char *frame, fault *why)
{
    if (in_place)
        draw(frame);
    else
        printf("%s%s", has_shown ? "\n" : "", frame);
    has_shown = true;
    return output_flush(why);
}

// ---- --watch, which carries on through restarts of the daemon ----

typedef struct {
    attnd_client *client;       // or NULL
    Attnd__Reply *now, *before; // or NULL; both from one run of the daemon
} watcher;

static void free_reply(Attnd__Reply **reply)
{
    if (*reply)
        attnd__reply__free_unpacked(*reply, NULL);
    *reply = NULL;
}

// libattnd reconnects by itself, so a restart of the daemon may show in no other way.
static bool is_same_daemon(const Attnd__Status *now, const Attnd__Status *before)
{
    return now->pid == before->pid && now->activity->uptime_ns > before->activity->uptime_ns &&
           now->requests >= before->requests;
}

static bool take_status(watcher *w, const char *address, fault *why)
{
    free_reply(&w->before);
    w->before = w->now;
    w->now = NULL;
    bool ok = (w->client || connect_for_control(address, &w->client, why)) &&
              succeeded(client_get_status(w->client, true, &w->now), why) &&
              (w->now->status->activity ||
               FAIL(why, FAULT_PROTOCOL, "the daemon's status has no activity"));
    if (!ok) {
        attnd_close(w->client);
        w->client = NULL;
        free_reply(&w->now);
    }
    if (w->before && !(ok && is_same_daemon(w->now->status, w->before->status)))
        free_reply(&w->before);
    return ok;
}

static bool is_transient(const fault *error)
{
    return error->code == FAULT_UNAVAILABLE || error->code == FAULT_DEADLINE_EXCEEDED ||
           error->code == FAULT_RESOURCE_EXHAUSTED;
}

static void print_waiting(FILE *to, const fault *error)
{
    char safe[sizeof error->message * MAX_ESCAPE_BYTES];
    fprintf(to, "waiting for the daemon: %s\n",
            text_escape(safe, sizeof safe, error->message, ESCAPE_PLAIN));
}

static void print_view(FILE *to, const watcher *w)
{
    Attnd__Status *status = w->now->status;
    static const Attnd__Activity at_start = ATTND__ACTIVITY__INIT;
    const Attnd__Activity *before = w->before ? w->before->status->activity : &at_start;
    sanitize_message(&status->base);
    print_summary(to, status);
    print_requests(to, status->activity, before);
    print_tables(to, status);
    print_clients(to, status->activity, before);
}

static bool show_text(const watcher *w, const fault *error, fault *why)
{
    text_builder view;
    FILE *to = text_begin(&view);
    if (!to)
        return NO_MEMORY(why, "the view");
    if (w->now)
        print_view(to, w);
    else
        print_waiting(to, error);
    char *frame = text_end(&view);
    bool ok = (frame || NO_MEMORY(why, "the view")) && screen_show(frame, why);
    free(frame);
    return ok;
}

static bool show_json(const watcher *w, const fault *error, fault *why)
{
    if (!w->now)
        print_waiting(stderr, error);
    return !w->now || (print_json(w->now->status, why) && output_flush(why));
}

static void sleep_until(int64_t ns)
{
    struct timespec until = {ns / NS_PER_S, ns % NS_PER_S};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        continue;
}

// Returns only after `count` views, or on an error that waiting would not fix.
static bool watch(const status_options *flags, fault *why)
{
    if (!flags->json)
        screen_open();
    watcher w = {0};
    bool ok = true;
    int64_t due_ns = 0;
    for (int64_t views = 0; ok && (views < flags->count || !flags->count); views++) {
        sleep_until(due_ns);
        due_ns = clock_now_ns() + (int64_t)(flags->interval * NS_PER_S);
        ok = (take_status(&w, flags->address, why) || is_transient(why)) &&
             (flags->json ? show_json : show_text)(&w, why, why);
    }
    screen_close();
    ok = ok && w.now;
    free_reply(&w.now);
    free_reply(&w.before);
    attnd_close(w.client);
    return ok;
}

// ---- The command ----

static bool run_status(int count, char **arguments, fault *why)
{
    status_options flags = {0};
    if (!options_load(options, FOR_STATUS, &flags, count, arguments, why))
        return false;
    if (flags.watch) {
        flags.interval = flags.interval > 0 ? flags.interval : DEFAULT_INTERVAL;
        return watch(&flags, why);
    }
    if (flags.interval > 0 || flags.count > 0)
        return INVALID(why, "--interval and --count are for --watch");

    attnd_client *client;
    if (!connect_for_control(flags.address, &client, why))
        return false;
    Attnd__Reply *reply = NULL;
    bool ok = succeeded(client_get_status(client, false, &reply), why);
    if (ok && flags.json) {
        ok = print_json(reply->status, why);
    } else if (ok) {
        sanitize_message(&reply->status->base);
        print_summary(stdout, reply->status);
        print_tables(stdout, reply->status);
    }
    free_reply(&reply);
    attnd_close(client);
    return ok && output_flush(why);
}

const subcommand status_command = {"status", "Show a running daemon's devices, clients and caches.",
                                   FOR_STATUS, options, run_status};
