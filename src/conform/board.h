/* The memory that the processes of one check share with each other and with the runner. */
#pragma once

#include "conform/check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

enum verdict { PASSED, FAILED, SKIPPED, VERDICTS };

enum { DETAIL_SIZE = 512 };

struct board {
    pthread_barrier_t barrier;
    /* The read end of a pipe that the runner closes when the check is over. */
    int lifeline;
    struct {
        pid_t pid;
        const char *file; /* of the last step begun */
        int line;
        atomic_bool stopped;   /* set by the runner */
        atomic_bool departing; /* its early end is part of the check */
        atomic_bool finished;
    } processes[MAX_SIDES];
    atomic_bool departed; /* set by the runner */
    atomic_bool flag;
    unsigned char mailbox[512];

    /* Whoever claims the verdict writes `detail`, and then `verdict`. */
    atomic_flag claimed;
    _Atomic enum verdict verdict;
    char detail[DETAIL_SIZE];
    char notes[DETAIL_SIZE];
};

extern struct board *board;

/* Writes " (process B, after flush.c:42)", or as much of it as applies. */
void board_describe_place(enum side side, char *text, size_t size);
