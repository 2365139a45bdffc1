// The settings of `attnd serve`. One table gives the flags, the ATTND_* variables and the help.
#pragma once

#include <stdio.h>

#include "base/fault.h"
#include "proto/address.h"
#include "server/log.h"

#define MAX_LISTENERS 16

typedef struct {
    address_text at[MAX_LISTENERS];
    int count;
} address_list;

typedef struct {
    address_list listen;
    const char *device, *isa;
    int threads;
    int64_t kv_memory, max_payload;
    log_level log_level;
    bool lifeline;
} settings;

// A flag overrides a variable, which overrides the default. The result points into `arguments`.
bool settings_load(settings *result, int count, char **arguments, fault *why);

void settings_print_help(FILE *to);
