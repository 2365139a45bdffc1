#include "attn/cpu/team.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

struct cpu_team {
    pthread_mutex_t lock;
    pthread_cond_t wanted, finished;
    cpu_job *job;
    void *context;
    int seats, seated; // worker numbers: on offer, and taken
    int busy;          // helpers inside the job
    bool closing;
    int helper_count;
    pthread_t helpers[];
};

static void *help(void *argument)
{
    cpu_team *team = argument;
    pthread_setname_np(pthread_self(), "attnd-kernel");
    pthread_mutex_lock(&team->lock);
    while (!team->closing) {
        if (team->seated >= team->seats) {
            pthread_cond_wait(&team->wanted, &team->lock);
            continue;
        }
        int worker = team->seated++;
        team->busy++;
        pthread_mutex_unlock(&team->lock);
        team->job(team->context, worker);
        pthread_mutex_lock(&team->lock);
        if (--team->busy == 0)
            pthread_cond_signal(&team->finished);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

cpu_team *cpu_team_create(int size, fault *why)
{
    int64_t bytes = (int64_t)sizeof(cpu_team) + size * (int64_t)sizeof(pthread_t);
    cpu_team *team = allocate(1, bytes, "a thread team", why);
    if (!team)
        return NULL;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wanted, NULL);
    pthread_cond_init(&team->finished, NULL);

    for (; team->helper_count < size - 1; team->helper_count++) {
        errno = pthread_create(&team->helpers[team->helper_count], NULL, help, team);
        if (errno) {
            fault_set_errno(why, FAULT_RESOURCE_EXHAUSTED, "cannot start %d threads", size);
            cpu_team_destroy(team);
            return NULL;
        }
    }
    return team;
}

void cpu_team_destroy(cpu_team *team)
{
    pthread_mutex_lock(&team->lock);
    team->closing = true;
    pthread_cond_broadcast(&team->wanted);
    pthread_mutex_unlock(&team->lock);
    for (int i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i], NULL);
    pthread_cond_destroy(&team->finished);
    pthread_cond_destroy(&team->wanted);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void cpu_team_run(cpu_team *team, int width, cpu_job *job, void *context)
{
    if (width <= 1) {
        job(context, 0);
        return;
    }
    pthread_mutex_lock(&team->lock);
    team->job = job;
    team->context = context;
    team->seats = width;
    team->seated = 1;
    pthread_mutex_unlock(&team->lock);
    for (int helper = 1; helper < width; helper++)
        pthread_cond_signal(&team->wanted);

    job(context, 0);

    pthread_mutex_lock(&team->lock);
    team->seats = 0;
    while (team->busy > 0)
        pthread_cond_wait(&team->finished, &team->lock);
    pthread_mutex_unlock(&team->lock);
}
