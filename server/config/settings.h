// The settings of `attnd serve` and `attnd check`. One table gives the flags, the ATTND_*
// variables, the keys of a settings file and the help, from which scripts/describe_settings.py
// writes the docs. Settings are loaded once, at the start, and any thread may then read them.
#pragma once

#include "server/config/options.h"

#define MAX_SETTINGS 96

// A setting's text, and where it came from. A later source overrides an earlier one.
typedef struct {
    enum setting_source { FROM_DEFAULT, FROM_FILE, FROM_VARIABLE, FROM_FLAG } source;
    int line; // in the file
    const char *text;
} setting_value;

// Its strings point into `texts`, so a copy is valid only while the original lives.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): there is only one
typedef struct {
    const char *config_file; // or empty
    bool check_config;
    address_list listen;
    unsigned socket_mode;                                                 // or 0 for auto
    const char *socket_group, *tenant_file, *tls_cert, *tls_key, *tls_ca; // or empty
    bool trusted_network;
    device_choice device;
    shard_choice shard;
    int ranks; // on all nodes; with `join`, 0 leaves it to the leader
    const char *rank_listen, *join, *rank_token_file; // or empty
    double join_timeout, rank_timeout;                // in seconds
    memory_size shard_wave;
    const char *isa;
    int threads;
    unsigned cuda_families; // bit i allows family i
    bool invariant;
    double check_timeout, hang_timeout; // in seconds; the second is 0 for auto
    bool quick;
    const char *verdict; // or empty
    memory_size kv_memory, max_payload, spill_memory, spill_disk;
    const char *spill_dir, *snapshot_dir; // or empty, for none and for auto
    bool snapshot_dir_auto, forbid_mapping, drop_prefixes;
    int64_t max_connections, max_regions;
    memory_size max_request_memory, max_table_memory, max_region_memory, max_workspace;
    double handshake_timeout, stall_timeout, job_timeout, step_timeout; // in seconds
    const char *http_listen;                                            // or empty
    bool metrics_names;
    double health_timeout; // in seconds
    log_level log_level;
    log_format log_format;
    double drain_timeout; // in seconds
    bool is_private, lifeline;

    setting_value values[MAX_SETTINGS]; // by row of settings_table
    char texts[64 * KIB];               // storage for the strings above
    size_t texts_used;
} settings;

extern const option settings_table[];

// A flag overrides a variable, which overrides the file, which overrides the default.
bool settings_load(settings *config, subcommand_id command, int count, char **arguments,
                   fault *why);

// Whether the GPUs are to be the ranks of a group of shards.
bool settings_want_group(const settings *config);

// Puts the settings file's name and this line before the fault's message, and returns false.
bool settings_locate_fault(const settings *config, int line, fault *why);

// For --check-config: prints a file that gives the same settings, with their sources as comments.
void settings_print(FILE *to, const settings *config);
