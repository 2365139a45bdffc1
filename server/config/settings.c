#include "server/config/settings.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/text.h"
#include "proto/text_file.h"

// Where --check-config starts the comment that names a setting's source.
#define SOURCE_COLUMN 44

// ---- The table ----

#define AT(field) offsetof(settings, field)

const option settings_table[] = {
    {"config", "FILE", "", parse_text, AT(config_file), FOR_SERVE | FOR_CHECK | NOT_PRIVATE,
     "A file of settings, with lines such as `kv-memory = 8GiB`. Flags and variables override it."},
    {"check-config", NULL, "false", parse_switch, AT(check_config), FOR_SERVE | FLAG_ONLY,
     "Check the settings and the files that they name, print them with their sources, and exit."},
    {"listen", "ADDRESS", "", parse_addresses, AT(listen), FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "unix:PATH, tcp:HOST:PORT or tls:HOST:PORT; may be repeated. The default is $ATTND_ADDRESS, "
     "else unix:$XDG_RUNTIME_DIR/attnd.sock, else unix:/tmp/attnd-UID.sock."},
    {"socket-mode", "MODE", "auto", parse_socket_mode, AT(socket_mode),
     FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "Who may connect to a Unix socket, and without --tenant-file to a loopback address, in octal. "
     "auto is 600, or with --socket-group 660. 666 admits every user of the host."},
    {"socket-group", "GROUP", "", parse_text, AT(socket_group),
     FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "The group to which --socket-mode applies, by name or number."},
    {"tenant-file", "FILE", "", parse_text, AT(tenant_file), FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "A file of tenants, each line with a name, a token and optionally a KV quota. Every client "
     "then needs a token. Listening beyond loopback needs this."},
    {"tls-cert", "FILE", "", parse_text, AT(tls_cert), FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "The PEM certificate of the tls: addresses, followed by its chain."},
    {"tls-key", "FILE", "", parse_text, AT(tls_key), FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "The PEM private key of --tls-cert, without a passphrase."},
    {"tls-ca", "FILE", "", parse_text, AT(tls_ca), FOR_SERVE | NOT_PRIVATE,
     "The PEM CA certificates that verify the leader at a tls: --join address. The default is the "
     "system's."},
    {"trusted-network", NULL, "false", parse_switch, AT(trusted_network), FOR_SERVE | NOT_PRIVATE,
     "Allow a tcp: address beyond loopback, where tokens and tensors travel unencrypted."},
    {"device", "DEVICE", "auto", parse_device, AT(device), FOR_SERVE,
     "cpu, cuda (which is cuda:0), cuda:N or cuda:N,M,... auto is cuda:0 if that passes its check, "
     "else the CPU."},
    {"device", "DEVICE", "auto", parse_device, AT(device), FOR_CHECK,
     "cpu, cuda:N or cuda:N,M,... auto is all of them."},
    {"shard", "LAYOUT", "auto", parse_shard, AT(shard), FOR_SERVE,
     "How GPUs share the work: heads (tensor parallel), context (context parallel), or none (each "
     "GPU is a separate device). auto is heads if every rank gets a KV head, else context."},
    {"ranks", "N", "auto", parse_ranks, AT(ranks), FOR_SERVE | NOT_PRIVATE,
     "The number of GPUs in the group, on all its nodes, up to 64. auto is the number in "
     "--device."},
    {"rank-listen", "ADDRESS", "", parse_text, AT(rank_listen), FOR_SERVE | NOT_PRIVATE,
     "Where the ranks of other nodes join: tls:HOST:PORT, tcp:HOST:PORT or unix:PATH."},
    {"join", "ADDRESS", "", parse_text, AT(join), FOR_SERVE | NOT_PRIVATE,
     "Serve no clients, but run the GPUs as ranks of the leader that has this --rank-listen."},
    {"rank-token-file", "FILE", "", parse_text, AT(rank_token_file), FOR_SERVE | NOT_PRIVATE,
     "A file with the token, of 16 to 256 characters, that a group's nodes share. --rank-listen "
     "and --join need it."},
    {"join-timeout", "SECONDS", "600", parse_seconds, AT(join_timeout), FOR_SERVE,
     "How long to wait for all ranks to join, after the start-up check."},
    {"rank-timeout", "SECONDS", "30", parse_seconds, AT(rank_timeout), FOR_SERVE,
     "A rank that is silent for this long has failed, and its group with it."},
    {"shard-wave", "SIZE", "64MiB", parse_absolute_size, AT(shard_wave), FOR_SERVE,
     "The chunk size of a sharded call: about how much of its tensors a rank takes at a time."},
    {"threads", "N", "auto", parse_threads, AT(threads), FOR_SERVE | FOR_CHECK,
     "CPU kernel threads: 1 to 1024, or a share such as 50%. auto is all that the affinity mask "
     "and cgroup quota allow."},
    {"isa", "NAME", "auto", parse_isa, AT(isa), FOR_SERVE,
     "CPU kernels: avx512bf16, avx512, avx2, neon or portable. auto is the best that the CPU "
     "runs."},
    {"isa", "NAME", "auto", parse_isa, AT(isa), FOR_CHECK,
     "CPU kernels: avx512bf16, avx512, avx2, neon or portable. auto is all that the CPU runs."},
    {"cuda-kernels", "FAMILIES", "auto", parse_families, AT(cuda_families), FOR_SERVE | FOR_CHECK,
     "GPU kernels: wgmma (Hopper), mma (tensor cores), general, or several joined by +. auto is "
     "all that the GPU runs."},
    {"invariant", NULL, "false", parse_switch, AT(invariant), FOR_SERVE | FOR_CHECK,
     "Give a token the same bits in training, prefill and decode. The CPU always does. On a GPU it "
     "slows long prefills."},
    {"check-timeout", "SECONDS", "300", parse_seconds, AT(check_timeout), FOR_SERVE | FOR_CHECK,
     "The time limit of the kernels' start-up check. On a GPU newer than the build, it includes "
     "the driver's JIT compilation."},
    {"hang-timeout", "SECONDS", "auto", parse_seconds_or_auto, AT(hang_timeout),
     FOR_SERVE | FOR_CHECK,
     "A GPU kernel that makes no progress for this long has hung, and its device has failed. "
     "A kernel that works may run for any time. auto is 15, or under MPS 30 after a cancellation "
     "or deadline."},
    {"quick", NULL, "false", parse_switch, AT(quick), FOR_CHECK | FLAG_ONLY,
     "Run only the small cases that `attnd serve` runs before it uses a GPU."},
    {"verdict", "KEY", "", parse_text, AT(verdict), FOR_CHECK | FLAG_ONLY,
     "For libattnd: run the quick check on one GPU, and print only which kernels to use. A pass of "
     "all is remembered under this key."},
    {"kv-memory", "SIZE", "auto", parse_size_or_auto, AT(kv_memory), FOR_SERVE,
     "The KV cache budget of each device, which caches draw on as they fill. A share is of the "
     "device's memory. "
     "auto is 50%, or on the CPU less if other limits are raised. A rank sets all of it aside at "
     "the start."},
    {"forbid-mapping", NULL, "false", parse_switch, AT(forbid_mapping), FOR_SERVE,
     "Refuse mapped caches, whose workers can read and spoil all of such a cache."},
    {"spill-memory", "SIZE", "auto", parse_spill_memory, AT(spill_memory), FOR_SERVE,
     "Host memory for offloaded sequences and evicted prefixes, or 0. auto is up to 25% beside a "
     "GPU, and 0 on the CPU."},
    {"spill-dir", "FOLDER", "none", parse_folder, AT(spill_dir), FOR_SERVE | LEADER_ONLY,
     "Where offloaded sequences and evicted prefixes go when --spill-memory is full."},
    {"spill-disk", "SIZE", "64GiB", parse_absolute_size, AT(spill_disk), FOR_SERVE,
     "The most disk space that sequences and prefixes take in --spill-dir."},
    {"drop-prefixes", NULL, "false", parse_switch, AT(drop_prefixes), FOR_SERVE,
     "Drop evicted prefixes instead of spilling them, so that no step waits for their copies."},
    {"snapshot-dir", "FOLDER", "auto", parse_snapshot_dir, AT(snapshot_dir),
     FOR_SERVE | LEADER_ONLY | NOT_PRIVATE,
     "Where named sequences are saved, on request and at shutdown. auto is a private folder under "
     "the user's state directory, one for each address. none keeps nothing, and is the default "
     "with --private or --join."},
    {"max-payload", "SIZE", "16GiB", parse_payload_size, AT(max_payload), FOR_SERVE,
     "The most inline tensor bytes in one request or reply. Shared memory is not counted."},
    {"max-request-memory", "SIZE", "auto", parse_size_or_auto, AT(max_request_memory), FOR_SERVE,
     "Host memory for all clients' messages, payloads, queued jobs and unread replies. "
     "auto is a part of what the other limits leave: 20% by default on the CPU."},
    {"max-table-memory", "SIZE", "auto", parse_size_or_auto, AT(max_table_memory), FOR_SERVE,
     "Host memory for all sequences, page tables, token ids, prefix trees and open steps. "
     "auto is a part of what the other limits leave: 5% by default on the CPU."},
    {"max-workspace", "SIZE", "auto", parse_size_or_auto, AT(max_workspace), FOR_SERVE,
     "Host memory for the workspace of all running jobs. "
     "auto is a part of what the other limits leave: 15% by default on the CPU."},
    {"max-connections", "N", "4096", parse_count, AT(max_connections), FOR_SERVE,
     "The most clients. As many again may be in their handshake."},
    {"max-regions", "N", "32768", parse_count, AT(max_regions), FOR_SERVE,
     "The most shared regions of all clients. Keep it well under vm.max_map_count."},
    {"max-region-memory", "SIZE", "16TiB", parse_size, AT(max_region_memory), FOR_SERVE,
     "The most address space that all regions in the host's memory take."},
    {"handshake-timeout", "SECONDS", "10", parse_seconds, AT(handshake_timeout), FOR_SERVE,
     "A connection whose Hello has not come by then is closed."},
    {"stall-timeout", "SECONDS", "60", parse_seconds, AT(stall_timeout), FOR_SERVE,
     "A client that takes longer over a frame, or over 1 MiB of one, is dropped."},
    {"job-timeout", "SECONDS", "3600", parse_seconds, AT(job_timeout), FOR_SERVE,
     "A job that has been queued or running for this long is stopped."},
    {"step-timeout", "SECONDS", "3600", parse_seconds, AT(step_timeout), FOR_SERVE,
     "A step that has been idle for this long is aborted, whatever its own timeout."},
    {"http-listen", "ADDRESS", "", parse_text, AT(http_listen), FOR_SERVE | NOT_PRIVATE,
     "Where to serve /metrics, /healthz and /readyz, without tokens: tcp:HOST:PORT or unix:PATH."},
    {"metrics-names", NULL, "false", parse_switch, AT(metrics_names), FOR_SERVE,
     "Name tenants and caches in /metrics for whoever can reach --http-listen, and not only "
     "for the daemon's user and root on a host without tenants."},
    {"health-timeout", "SECONDS", "10", parse_seconds, AT(health_timeout), FOR_SERVE,
     "/healthz fails while the event loop, or a GPU kernel, has been stuck for this long."},
    {"log-level", "LEVEL", "info", parse_log_level, AT(log_level), FOR_SERVE,
     "error, warning, info or debug, which logs each refused request."},
    {"log-format", "FORMAT", "text", parse_log_format, AT(log_format), FOR_SERVE,
     "text, or json: an object a line, with time, level and message."},
    {"drain-timeout", "SECONDS", "20", parse_seconds, AT(drain_timeout), FOR_SERVE,
     "How long open steps, running jobs and unread replies may delay shutdown."},
    {"private", NULL, "false", parse_switch, AT(is_private), FOR_SERVE | FLAG_ONLY,
     "Ignore the variables that are meant for a shared daemon: its file, addresses, access, group "
     "and snapshots. Python's caches are then mapped by default."},
    {"lifeline", NULL, "false", parse_switch, AT(lifeline), FOR_SERVE | FLAG_ONLY,
     "Stop when standard input, a pipe, closes: for a daemon that must end with its parent."},
    {NULL},
};

_Static_assert(COUNT_OF(settings_table) <= MAX_SETTINGS, "raise MAX_SETTINGS");

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

// Whether a settings file may set it.
static bool has_key(const option *row)
{
    return !(row->flags & FLAG_ONLY) && row->offset != AT(config_file);
}

static setting_value *value_named(settings *config, const char *name)
{
    return &config->values[options_find(settings_table, name, FOR_SERVE) - settings_table];
}

// ---- Values and their sources ----

// Stores a copy of the text as the row's value, or adds it to a list from the same source. It is
// dropped if a source of higher precedence has set the row.
static bool store_value(settings *config, const option *row, setting_value value, fault *why)
{
    setting_value *current = &config->values[row - settings_table];
    if (current->source > value.source)
        return true;
    const char *before =
        current->source == value.source && option_is_list(row) ? current->text : "";
    size_t bytes = strlen(before) + strlen(value.text) + sizeof ", ";
    if (bytes > sizeof config->texts - config->texts_used)
        return INVALID(why, "with %s, the settings have over %zu bytes", row->name,
                       sizeof config->texts);
    char *copy = config->texts + config->texts_used;
    config->texts_used += bytes;
    stpcpy(stpcpy(stpcpy(copy, before), *before ? ", " : ""), value.text);
    *current = (setting_value){value.source, value.line, copy};
    return true;
}

// An error names the flag, variable or key that the value came from.
static bool parse_value(settings *config, const option *row, setting_value value, fault *why)
{
    return option_parse(row, config, value.text, value.source == FROM_FLAG ? "--" : "",
                        value.source == FROM_VARIABLE ? option_variable(row).text : row->name, why);
}

bool settings_locate_fault(const settings *config, int line, fault *why)
{
    fault cause = *why;
    return INVALID(why, "%s:%d: %s", config->config_file, line, cause.message);
}

// Parses the values that came from this source into their fields.
static bool parse_source(settings *config, subcommand_id command, enum setting_source source,
                         fault *why)
{
    for (const option *row = settings_table; row->name; row++) {
        setting_value *value = &config->values[row - settings_table];
        if (!(row->flags & command) || value->source != source)
            continue;
        if (!value->text)
            value->text = row->default_text;
        if (!parse_value(config, row, *value, why))
            return source == FROM_FILE && settings_locate_fault(config, value->line, why);
    }
    return true;
}

// ---- Flags and environment variables ----

static bool read_flags(settings *config, subcommand_id command, int count, char **arguments,
                       fault *why)
{
    for (int at = 0; at < count;) {
        setting_value value = {FROM_FLAG};
        const option *row =
            options_next_flag(settings_table, command, count, arguments, &at, &value.text, why);
        if (!row || !store_value(config, row, value, why))
            return false;
    }
    return true;
}

static bool read_variables(settings *config, subcommand_id command, fault *why)
{
    // A worker's environment may hold settings that are meant for a shared daemon.
    bool serves_one_worker = config->is_private || config->verdict;
    unsigned ignored = FLAG_ONLY | (serves_one_worker ? NOT_PRIVATE : 0);
    for (const option *row = settings_table; row->name; row++) {
        const char *text = getenv(option_variable(row).text);
        if (!(row->flags & command) || row->flags & ignored || !text)
            continue;
        // An env file or a mounted secret may leave a newline, which would go unnoticed in a path.
        char *copy = strdup(text);
        if (!copy)
            return NO_MEMORY(why, "the settings");
        setting_value value = {FROM_VARIABLE, .text = text_trim(copy)};
        bool ok = !*value.text || store_value(config, row, value, why);
        free(copy);
        if (!ok)
            return false;
    }
    return true;
}

// ---- The settings file: INI, with the quotes and comments of proto/text_file.h ----

typedef struct {
    settings *config;
    subcommand_id command;
    fault *why;
    text_file file;
    int folder_length;            // of the folder in the file's path, with its slash
    const char *section;          // the latest heading, or empty
    int first_line[MAX_SETTINGS]; // where each row was first set, or 0
    const char *first_value[MAX_SETTINGS];
    settings scratch; // values are parsed into this only to check them
} file_reader;

static bool set_text(file_reader *r, const option *row, const char *text)
{
    setting_value value = {FROM_FILE, r->file.line_number, text};
    // A value is checked even if a flag or a variable overrides it.
    r->scratch.listen.count = 0;
    return parse_value(&r->scratch, row, value, r->why) &&
           (!(row->flags & r->command) || store_value(r->config, row, value, r->why));
}

// A relative path starts at the file's folder, so that it means the same wherever attnd is started.
static bool set_path(file_reader *r, const option *row, const char *scheme, const char *path)
{
    if (*path == '$') // else a folder of that name would be created
        return INVALID(r->why, "%s starts with $, but a file's variables are not expanded",
                       row->name);
    if (*path == '~' && path[1] && path[1] != '/')
        return INVALID(r->why, "%s starts with ~, but only ~/ is expanded", row->name);
    const char *home = *path == '~' ? getenv("HOME") : "";
    if (*path == '~' && !(home && *home))
        return INVALID(r->why, "%s starts with ~/, and $HOME is not set", row->name);
    char whole[PATH_MAX];
    int length = *home
                     ? snprintf(whole, sizeof whole, "%s%s%s", scheme, home, path + 1)
                     : snprintf(whole, sizeof whole, "%s%.*s%s", scheme,
                                *path == '/' ? 0 : r->folder_length, r->config->config_file, path);
    return length < PATH_MAX ? set_text(r, row, whole)
                             : INVALID(r->why, "%s has over %d bytes", row->name, PATH_MAX - 1);
}

static bool set_address(file_reader *r, const option *row, const char *address)
{
    const char *path = starts_with(address, "unix:") ? address + strlen("unix:") : "";
    return *path && *path != '@' ? set_path(r, row, "unix:", path) : set_text(r, row, address);
}

static bool set_value(file_reader *r, const option *row, char *value)
{
    if (option_takes(row, "FILE") || (option_takes(row, "FOLDER") && !is_keyword(value)))
        return set_path(r, row, "", value);
    if (!option_is_list(row))
        return option_takes(row, "ADDRESS") ? set_address(r, row, value) : set_text(r, row, value);
    for (char *item; (item = strsep(&value, ","));) {
        item = text_trim(item);
        if (*item && !set_address(r, row, item))
            return false;
    }
    return true;
}

static const option *find_key(file_reader *r, const char *written)
{
    char copy[64];
    snprintf(copy, sizeof copy, "%s", written);
    char *key = text_trim(copy);
    option_fold_name(key);
    const option *row = options_find(settings_table, key, r->command);
    row = row ? row : options_find(settings_table, key, FOR_SERVE | FOR_CHECK);
    if (row && has_key(row))
        return row;
    const option *nearest = options_nearest(settings_table, key, FOR_SERVE, true);
    if (row)
        fault_set(r->why, FAULT_INVALID_ARGUMENT, "a file cannot set %s; give --%s", key, key);
    else if (nearest && has_key(nearest))
        fault_set(r->why, FAULT_INVALID_ARGUMENT, "unknown key '%.64s'; did you mean %s?", written,
                  nearest->name);
    else
        fault_set(r->why, FAULT_INVALID_ARGUMENT, "unknown key '%.64s'; see `attnd serve --help`",
                  written);
    return NULL;
}

// A key that is repeated with another value is an error: either might be the one that was meant.
static bool check_no_conflict(file_reader *r, const option *row, const char *value)
{
    ptrdiff_t i = row - settings_table;
    if (!r->first_line[i]) {
        r->first_line[i] = r->file.line_number;
        r->first_value[i] = value;
    }
    return option_is_list(row) || strcmp(value, r->first_value[i]) == 0 ||
           INVALID(r->why, "%s has another value on line %d; keep one", row->name,
                   r->first_line[i]);
}

static bool read_setting(file_reader *r, const char *key, char *rest)
{
    // Ignoring headings would make `listen` under [http] the daemon's main address.
    if (*r->section && strcasecmp(r->section, "attnd") != 0 && strcasecmp(r->section, "serve") != 0)
        return INVALID(r->why, "%.64s is under [%.64s]; keys go under [attnd], or under no heading",
                       key, r->section);
    const option *row = find_key(r, key);
    if (!row)
        return false;
    char what[64];
    snprintf(what, sizeof what, "the value of %s", row->name);
    char *value = text_take_value(rest, what, r->why);
    return value && check_no_conflict(r, row, value) && (!*value || set_value(r, row, value));
}

// The first of `delimiters` in the line, or NULL if there is none before a ; comment.
static char *find_delimiter(char *line, const char *delimiters)
{
    for (char *c = line; *c && !(isspace((unsigned char)*c) && c[1] == ';'); c++)
        if (strchr(delimiters, *c))
            return c;
    return NULL;
}

// A line is blank, a comment, [HEADING], KEY = VALUE or KEY: VALUE.
static bool read_line(file_reader *r, char *line)
{
    while (isspace((unsigned char)*line))
        line++;
    if (text_is_blank(line))
        return true;
    bool is_heading = *line == '[';
    char *end = is_heading ? strchr(line, ']') : NULL;
    if (end && !text_is_blank(end + 1))
        return INVALID(r->why, "'%.64s' follows the heading; give it a line of its own", end + 1);
    if (!(end = find_delimiter(line, is_heading ? "]" : "=:")))
        return INVALID(r->why, "expected KEY = VALUE, or a comment after #");
    *end = '\0';
    if (is_heading) {
        r->section = line + 1;
        return true;
    }
    for (char *c = end; c > line && isspace((unsigned char)c[-1]);)
        *--c = '\0';
    return read_setting(r, line, end + 1);
}

static bool read_file(settings *config, subcommand_id command, fault *why)
{
    file_reader r = {config, command, why, .section = ""};
    const char *path = config->config_file;
    bool ok = text_file_open(&r.file, path, path, why);
    // A pipe, as from --config <(...), is in no folder.
    const char *slash = S_ISREG(r.file.status.st_mode) ? strrchr(path, '/') : NULL;
    r.folder_length = slash ? (int)(slash + 1 - path) : 0;
    for (char *line; ok && (line = text_file_next_line(&r.file));)
        ok = read_line(&r, line) || settings_locate_fault(config, r.file.line_number, why);
    text_file_close(&r.file);
    return ok;
}

// ---- Rules between settings ----

bool settings_want_group(const settings *config)
{
    return config->shard != SHARDS_NONE &&
           (config->shard != SHARDS_AUTO || config->ranks > 1 || *config->join);
}

// A follower refuses a LEADER_ONLY setting only as a flag: all nodes may share variables and files.
static bool check_follower(const settings *config, fault *why)
{
    if (*config->rank_listen)
        return INVALID(why, "--join and --rank-listen exclude each other: a group has one leader");
    if (*config->tls_ca && starts_with(config->join, "tcp:"))
        return INVALID(why, "--tls-ca is given, but --join %s is never encrypted; join tls:%s",
                       config->join, config->join + strlen("tcp:"));
    for (const option *row = settings_table; row->name; row++)
        if (row->flags & LEADER_ONLY && config->values[row - settings_table].source == FROM_FLAG)
            return INVALID(why, "--%s is for the leader; with --join a process only runs ranks",
                           row->name);
    return true;
}

static bool check_leader(settings *config, fault *why)
{
    if (value_named(config, "tls-ca")->source == FROM_FLAG)
        return INVALID(why, "--tls-ca is for --join; clients have no certificates to verify");
    int local = config->device.count;
    if (config->ranks > local && !*config->rank_listen)
        return INVALID(why, "--ranks is %d and --device has %d; the others need --rank-listen",
                       config->ranks, local);
    return config->ranks > local || !*config->rank_listen ||
           INVALID(why, "--rank-listen needs --ranks to be more than the %d of --device", local);
}

// Also fills in `ranks`.
static bool check_shards(settings *config, fault *why)
{
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every field has at least its default
    const char *multi_node = *config->join          ? "--join"
                             : *config->rank_listen ? "--rank-listen"
                                                    : NULL;
    const char *group = multi_node ? multi_node : config->ranks ? "--ranks" : NULL;
    if (group && config->shard == SHARDS_NONE)
        return INVALID(why, "%s is for a group of shards, and --shard none forms none", group);
    if (config->device.kind == DEVICE_CPU && (group || settings_want_group(config)))
        return INVALID(why, "%s is for GPUs, and --device is cpu", group ? group : "--shard");
    if (config->invariant && config->shard == SHARDS_CONTEXT)
        return INVALID(why, "--invariant rules out --shard context, whose sums depend on how the "
                            "keys are spread; use --shard heads");
    if (config->ranks && config->ranks < config->device.count)
        return INVALID(why, "--ranks is %d, but --device alone has %d GPUs", config->ranks,
                       config->device.count);
    if (!config->ranks && !*config->join)
        config->ranks = config->device.count;
    if (!(*config->join ? check_follower(config, why) : check_leader(config, why)))
        return false;
    return !multi_node || *config->rank_token_file ||
           INVALID(why, "%s needs --rank-token-file, with the same secret on every node",
                   multi_node);
}

// ---- Loading ----

bool settings_load(settings *config, subcommand_id command, int count, char **arguments, fault *why)
{
    *config = (settings){0};
    if (!read_flags(config, command, count, arguments, why) ||
        !parse_source(config, command, FROM_FLAG, why) || !read_variables(config, command, why) ||
        !parse_source(config, command, FROM_VARIABLE, why) ||
        (config->config_file && !read_file(config, command, why)) ||
        !parse_source(config, command, FROM_FILE, why))
        return false;
    setting_value *snapshots = value_named(config, "snapshot-dir");
    if (snapshots->source == FROM_DEFAULT && (config->is_private || config->join))
        snapshots->text = "none";
    if (!parse_source(config, command, FROM_DEFAULT, why))
        return false;
    config->snapshot_dir_auto = command == FOR_SERVE && strcasecmp(snapshots->text, "auto") == 0;
    if (config->listen.count == 0)
        config->listen.at[config->listen.count++] = address_default();
    if (command == FOR_SERVE && starts_with(config->http_listen, "tls:"))
        return INVALID(why, "--http-listen is %s, but it speaks only plain HTTP",
                       config->http_listen);
    return command != FOR_SERVE || check_shards(config, why);
}

// ---- --check-config ----

// Returns the number of bytes printed.
static int print_escaped(FILE *to, const char *text)
{
    char safe[PATH_MAX * MAX_ESCAPE_BYTES];
    return fprintf(to, "%s", text_escape(safe, sizeof safe, text, ESCAPE_PLAIN));
}

static void print_source(FILE *to, const settings *config, const option *row)
{
    const setting_value *value = &config->values[row - settings_table];
    switch (value->source) {
    case FROM_DEFAULT:
        fputs("default\n", to);
        break;
    case FROM_FILE:
        print_escaped(to, config->config_file);
        fprintf(to, ":%d\n", value->line);
        break;
    case FROM_VARIABLE:
        fprintf(to, "$%s\n", option_variable(row).text);
        break;
    case FROM_FLAG:
        fprintf(to, "--%s\n", row->name);
        break;
    }
}

// Clients have ATTND_ variables too, and Kubernetes makes some up, so an unknown one is no error.
static void print_misspelt_variables(FILE *to)
{
    for (char **entry = environ; *entry; entry++) {
        variable_name name;
        snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(*entry, "="), *entry);
        const option *row =
            starts_with(name.text, "ATTND_")
                ? options_nearest(settings_table, name.text + strlen("ATTND_"), FOR_SERVE, false)
                : NULL;
        if (row && !(row->flags & FLAG_ONLY) && strcmp(name.text, option_variable(row).text) != 0) {
            fputs("# $", to);
            print_escaped(to, name.text);
            fprintf(to, " is ignored; did you mean $%s?\n", option_variable(row).text);
        }
    }
}

// No setting is itself a secret: those are in the files that settings name.
void settings_print(FILE *to, const settings *config)
{
    for (const option *row = settings_table; row->name; row++) {
        if (!(row->flags & FOR_SERVE) || !has_key(row))
            continue;
        const char *text = config->values[row - settings_table].text;
        if (row->offset == AT(listen) && !*text && !*config->join)
            text = config->listen.at->text;
        const char *quote = !strpbrk(text, "#;") ? "" : strchr(text, '"') ? "'" : "\"";
        int column = fprintf(to, "%s = %s", row->name, quote);
        column += print_escaped(to, text);
        column += fprintf(to, "%s", quote);
        fprintf(to, "%*s # ", (int)max64(SOURCE_COLUMN - column, 0), "");
        print_source(to, config, row);
    }
    print_misspelt_variables(to);
}
