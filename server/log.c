#include "server/log.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

const char *const log_level_names[LOG_LEVELS] = {"error", "warning", "info", "debug"};

static log_level threshold = LOG_INFO;

void log_set_level(log_level level)
{
    threshold = level;
}

void log_event(log_level level, const char *format, ...)
{
    // A pipe that no one reads must not stop the daemon. If it has any room, a line fits.
    if (level > threshold || poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, 0) == 0)
        return;
    char text[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    time_t now = time(NULL);
    struct tm parts;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &parts));
    fprintf(stderr, "%s attnd %s: %s\n", stamp, log_level_names[level], text);
}
