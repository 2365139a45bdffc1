#include "base/interrupter.h"

#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PERIOD_NS 200000

#ifndef sigev_notify_thread_id // which older glibc lacks
#define sigev_notify_thread_id _sigev_un._tid
#endif

// An ignored signal would interrupt nothing.
static void on_interrupt(int number)
{
    (void)number;
}

interrupter interrupter_start(void)
{
    sigaction(SIGURG, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              NULL);
    sigset_t urgent;
    sigemptyset(&urgent);
    sigaddset(&urgent, SIGURG);
    pthread_sigmask(SIG_UNBLOCK, &urgent, NULL);

    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG};
    event.sigev_notify_thread_id = (pid_t)syscall(SYS_gettid);
    interrupter started = {0};
    started.running = timer_create(CLOCK_MONOTONIC, &event, &started.timer) == 0;
    if (started.running)
        timer_settime(started.timer, 0, &(struct itimerspec){{0, PERIOD_NS}, {0, PERIOD_NS}}, NULL);
    return started;
}

void interrupter_stop(interrupter started)
{
    int cause = errno;
    if (started.running)
        timer_delete(started.timer);
    errno = cause;
}
