// Clocks in nanoseconds, and deadlines on the monotonic one.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_US ((int64_t)1000)
#define NS_PER_MS ((int64_t)1000000)
#define NS_PER_S ((int64_t)1000000000)
#define NO_DEADLINE INT64_MAX

static inline int64_t clock_read_ns(clockid_t clock)
{
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline int64_t clock_now_ns(void)
{
    return clock_read_ns(CLOCK_MONOTONIC);
}

// The time `count` units from now. One too far off to represent is no deadline.
static inline int64_t clock_after(uint64_t count, int64_t unit_ns)
{
    int64_t now = clock_now_ns();
    return count < (uint64_t)((NO_DEADLINE - now) / unit_ns) ? now + (int64_t)count * unit_ns
                                                             : NO_DEADLINE;
}

// As a timeout for poll(): rounded up, and at most an hour.
static inline int clock_ms_until(int64_t deadline_ns)
{
    int64_t left_ns = deadline_ns - clock_now_ns();
    left_ns = left_ns < 3600 * NS_PER_S ? left_ns : 3600 * NS_PER_S;
    return left_ns > 0 ? (int)((left_ns + NS_PER_MS - 1) / NS_PER_MS) : 0;
}

// A condition variable for clock_cond_wait. pthread_cond_clockwait would need glibc 2.30, and the
// wheel runs on 2.28.
static inline void clock_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

// False if the deadline has passed.
static inline bool clock_cond_wait(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t deadline_ns)
{
    if (deadline_ns == NO_DEADLINE)
        return pthread_cond_wait(cond, lock) == 0;
    struct timespec due = {deadline_ns / NS_PER_S, deadline_ns % NS_PER_S};
    return pthread_cond_timedwait(cond, lock, &due) == 0;
}
