// The daemon's log: one line per event on standard error. Lines are dropped if that is full.
#pragma once

typedef enum { LOG_ERROR, LOG_WARNING, LOG_INFO, LOG_DEBUG, LOG_LEVELS } log_level;

extern const char *const log_level_names[LOG_LEVELS];

// Events less severe than this are left out. Set it before starting threads.
void log_set_level(log_level level);

__attribute__((format(printf, 2, 3))) void log_event(log_level level, const char *format, ...);
