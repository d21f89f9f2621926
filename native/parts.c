/* Checking a list of fragments, and sharing it out among threads. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kvfence.h"

#define MIN_PART_BYTES (512 << 10)
#define MIN_THREAD_BYTES (2 << 20) /* less does not repay starting a thread */
#define MAX_THREADS 8

int64_t kvf_measure(int64_t size, const int64_t *offsets, const int64_t *lengths, int64_t count) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        if (offsets[i] < 0 || lengths[i] < 0 || lengths[i] > size - offsets[i]) return KVF_OUT_OF_BOUNDS;
        if (__builtin_add_overflow(total, lengths[i], &total)) return KVF_OUT_OF_BOUNDS;
    }
    return total;
}

void split(struct parts *parts, const int64_t *lengths, int64_t total) {
    int64_t each = total / KVF_MAX_PARTS + 1, fragment = 0, skip = 0;
    if (each < MIN_PART_BYTES) each = MIN_PART_BYTES;
    each = (each + 4095) & ~INT64_C(4095); /* so that aligned fragments are cut between cache lines */
    parts->count = 0;
    parts->total = total;
    for (int64_t left = total; left > 0; left -= each, skip += each) {
        while (skip >= lengths[fragment]) skip -= lengths[fragment++];
        parts->part[parts->count++] = (struct part){fragment, skip, left < each ? left : each};
    }
}

struct crew {
    void (*work)(void *job, int index);
    void *job;
    int count;
    atomic_int next;
};

/* Parts are taken one at a time, so a thread that gets little of its processor holds up little. */
static void *take_parts(void *argument) {
    struct crew *crew = argument;
    for (int index; (index = atomic_fetch_add(&crew->next, 1)) < crew->count;) crew->work(crew->job, index);
    return NULL;
}

static int64_t usable_cpus(void) {
#ifdef __linux__
    cpu_set_t sets[8]; /* the call fails if the mask is smaller than the kernel's */
    return sched_getaffinity(0, sizeof sets, sets) == 0 ? CPU_COUNT_S(sizeof sets, sets) : 1;
#else
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

/* Threads last for one call. They inherit the caller's affinity, and a fork finds no pool or lock to break. */
void run_parts(const struct parts *parts, void (*work)(void *job, int index), void *job) {
    struct crew crew = {work, job, parts->count, 0};
    int64_t wanted = parts->total / MIN_THREAD_BYTES;
    if (wanted > 1) {
        int64_t cpus = usable_cpus();
        if (wanted > cpus) wanted = cpus;
        if (wanted > MAX_THREADS) wanted = MAX_THREADS;
    }
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started + 1 < wanted && pthread_create(&helpers[started], NULL, take_parts, &crew) == 0) started++;
    take_parts(&crew);
    while (started > 0) pthread_join(helpers[--started], NULL);
}
