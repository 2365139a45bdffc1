#include "server/settings.h"

#include <ctype.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "attn/cpu/cpu.h"
#include "server/host.h"

// Stores `text` in the field, or returns what was expected instead.
typedef const char *parser(void *field, const char *text);

typedef struct {
    const char *name;
    const char *value_name; // NULL for a switch
    const char *fallback;
    parser *parse;
    size_t offset;
    const char *help;
} setting;

static const char *parse_text(void *field, const char *text)
{
    *(const char **)field = text;
    return NULL;
}

static const char *parse_addresses(void *field, const char *text)
{
    address_list *list = field;
    for (text += strspn(text, ", "); *text; text += strspn(text, ", ")) {
        size_t length = strcspn(text, ",");
        if (list->count == MAX_LISTENERS || length >= sizeof(address_text))
            return "at most 16 addresses of at most 255 bytes";
        snprintf(list->at[list->count++].text, sizeof(address_text), "%.*s", (int)length, text);
        text += length;
    }
    return NULL;
}

static const char *parse_threads(void *field, const char *text)
{
    char *unit;
    double count = strtod(strcmp(text, "auto") == 0 ? "100%" : text, &unit);
    if (strcmp(unit, "%") == 0 && count > 0) // the nudge makes 33.33% of 6 come out as 2
        count = fmin(fmax(floor(count / 100 * host_cpus("") + 0.01), 1), CPU_MAX_THREADS);
    else if (*unit || !(count >= 1 && count <= CPU_MAX_THREADS) || count != floor(count))
        return "auto, a number from 1 to 1024, or a share such as 50%";
    *(int *)field = (int)count;
    return NULL;
}

static double unit_bytes(const char *unit)
{
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"", 1},         {"B", 1},    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
                 {"TiB", 0x1p40}, {"KB", 1e3}, {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
    if (strcmp(unit, "%") == 0)
        return (double)host_memory_bytes("") / 100;
    for (int i = 0; i < COUNT_OF(units); i++)
        if (strcasecmp(unit, units[i].name) == 0)
            return units[i].bytes;
    return 0;
}

static const char *parse_size(void *field, const char *text)
{
    char *unit;
    double bytes = strtod(text, &unit);
    bytes *= unit_bytes(unit + strspn(unit, " "));
    if (!(bytes >= 1 && bytes <= 0x1p50))
        return "a size such as 512MiB, 8GiB or 80% (of the memory)";
    *(int64_t *)field = (int64_t)bytes;
    return NULL;
}

static const char *parse_log_level(void *field, const char *text)
{
    for (log_level level = 0; level < LOG_LEVELS; level++) {
        if (strcmp(text, log_level_names[level]) == 0) {
            *(log_level *)field = level;
            return NULL;
        }
    }
    return "error, warning, info or debug";
}

static const char *parse_switch(void *field, const char *text)
{
    bool on = strcmp(text, "true") == 0 || strcmp(text, "1") == 0;
    if (!on && strcmp(text, "false") != 0 && strcmp(text, "0") != 0)
        return "true or false";
    *(bool *)field = on;
    return NULL;
}

#define AT(field) offsetof(settings, field)

static const setting table[] = {
    {"listen", "ADDRESS", "", parse_addresses, AT(listen),
     "unix:PATH or a loopback tcp:HOST:PORT; may be repeated. The default is $ATTND_ADDRESS,\n"
     "      else unix:$XDG_RUNTIME_DIR/attnd.sock, else unix:/tmp/attnd-UID.sock."},
    {"device", "DEVICE", "auto", parse_text, AT(device), "auto or cpu."},
    {"threads", "N", "auto", parse_threads, AT(threads),
     "Kernel threads. auto, or 100%, is all that the affinity mask and cgroup quota allow."},
    {"isa", "NAME", "auto", parse_text, AT(isa),
     "CPU kernels: avx512, avx2, neon or portable. auto is the best that the CPU runs."},
    {"kv-memory", "SIZE", "50%", parse_size, AT(kv_memory),
     "The budget that all caches draw on as they fill."},
    {"max-payload", "SIZE", "16GiB", parse_size, AT(max_payload),
     "The most inline tensor bytes in one request or reply. Shared memory is not counted."},
    {"log-level", "LEVEL", "info", parse_log_level, AT(log_level),
     "error, warning, info or debug, which logs each refused request."},
    {"lifeline", NULL, "false", parse_switch, AT(lifeline),
     "Stop when standard input, a pipe, closes: for a daemon that must end with its parent."},
};

typedef struct {
    char text[64];
} variable_name;

static variable_name variable_of(const setting *row)
{
    variable_name name;
    snprintf(name.text, sizeof name.text, "ATTND_%s", row->name);
    for (char *c = name.text; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper(*c));
    return name;
}

// `source` is the flag or variable that an error names.
static bool apply(settings *result, const setting *row, const char *source, const char *text,
                  fault *why)
{
    const char *expected = row->parse((char *)result + row->offset, text);
    return !expected || INVALID(why, "%.*s is '%s'; expected %s", (int)strcspn(source, "="), source,
                                text, expected);
}

static const setting *find_flag(const char *argument)
{
    size_t length = strcspn(argument, "=");
    for (int i = 0; i < COUNT_OF(table) && strncmp(argument, "--", 2) == 0; i++)
        if (length == 2 + strlen(table[i].name) &&
            strncmp(argument + 2, table[i].name, length - 2) == 0)
            return &table[i];
    return NULL;
}

bool settings_load(settings *result, int count, char **arguments, fault *why)
{
    *result = (settings){0};
    bool flagged[COUNT_OF(table)] = {false};
    for (int i = 0; i < count; i++) {
        const char *flag = arguments[i];
        const setting *row = find_flag(flag);
        if (!row)
            return INVALID(why, "unknown option '%s'; see `attnd serve --help`", flag);
        const char *equals = strchr(flag, '=');
        const char *text = equals ? equals + 1 : "true";
        if (!equals && row->value_name)
            text = ++i < count ? arguments[i] : "";
        if (!*text)
            return INVALID(why, "--%s needs a value", row->name);
        if (!apply(result, row, flag, text, why))
            return false;
        flagged[row - table] = true;
    }

    for (int i = 0; i < COUNT_OF(table); i++) {
        variable_name variable = variable_of(&table[i]);
        const char *text = getenv(variable.text);
        if (!flagged[i] &&
            !apply(result, &table[i], variable.text, text && *text ? text : table[i].fallback, why))
            return false;
    }
    if (result->listen.count == 0)
        result->listen.at[result->listen.count++] = address_default();
    return true;
}

void settings_print_help(FILE *to)
{
    for (int i = 0; i < COUNT_OF(table); i++) {
        const setting *row = &table[i];
        fprintf(to, "  --%s%s%s  ($%s%s%s)\n      %s\n", row->name, row->value_name ? " " : "",
                row->value_name ? row->value_name : "", variable_of(row).text,
                *row->fallback ? "; default " : "", row->fallback, row->help);
    }
}
