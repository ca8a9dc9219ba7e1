#include "conform/runner.h"

#include "conform/end.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A check's time limit, in multiples of the patience for one wait. */
enum { USUAL_LIMIT = 10, HEAVY_LIMIT = 100 };

/* Checks leave their objects to the end of the process, as many programs do. */
__attribute__((visibility("default"))) int __lsan_is_turned_off(void)
{
    return 1;
}

static bool anyone_departing(void)
{
    for (int side = 0; side < self.processes; side++)
        if (board->processes[side].departing)
            return true;
    return false;
}

static noreturn void take_part(const struct entry *entry, pid_t runner)
{
    sigset_t none;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != runner)
        _exit(1);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    /* A provider's own messages must not end up inside a JSON report. */
    dup2(STDERR_FILENO, STDOUT_FILENO);
    board->processes[self.side].pid = getpid();

    device_open();
    barrier();
    entry->check->body();
    if (!anyone_departing())
        barrier();
    during("cleaning up");
    end_destroy_all_qps();
    device_close();
    board->processes[self.side].finished = true;
    exit(0);
}

static void blame(struct entry *entry, enum side side, const char *seen)
{
    char place[64];

    board_describe_place(side, place, sizeof(place));
    entry->verdict = FAILED;
    snprintf(entry->detail, sizeof(entry->detail), "expected the check to end, seen %s%s", seen,
             place);
}

/* Takes in one status change of a process. Returns whether the check goes on. */
static bool observe(struct entry *entry, enum side side, int status)
{
    bool clean_exit = WIFEXITED(status) && WEXITSTATUS(status) == 0;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    char seen[64];

    if (board->verdict != PASSED) {
        entry->verdict = board->verdict;
        memcpy(entry->detail, board->detail, sizeof(entry->detail));
        return false;
    }
    if (board->processes[side].departing && (clean_exit || killed)) {
        board->departed = true;
        return true;
    }
    if (board->processes[side].finished && clean_exit)
        return true;
    if (WIFSIGNALED(status))
        snprintf(seen, sizeof(seen), "a crash: %s", strsignal(WTERMSIG(status)));
    else
        snprintf(seen, sizeof(seen), "an exit with status %d", WEXITSTATUS(status));
    blame(entry, side, seen);
    return false;
}

/* Returns when the verdict is known. Clears the pid of each process that has ended. */
static void supervise(struct entry *entry, pid_t *pids, const sigset_t *child_signal)
{
    int limit = entry->check->flags & HEAVY ? HEAVY_LIMIT : USUAL_LIMIT;
    uint64_t deadline_us = now_us() + (uint64_t)self.patience_ms * 1000 * limit;

    for (;;) {
        int first_alive = -1;

        for (int side = 0, status; side < self.processes; side++) {
            while (pids[side] && waitpid(pids[side], &status, WNOHANG | WUNTRACED) > 0) {
                if (WIFSTOPPED(status)) {
                    board->processes[side].stopped = true;
                    continue;
                }
                pids[side] = 0;
                if (!observe(entry, side, status))
                    return;
            }
            if (pids[side] && first_alive < 0)
                first_alive = side;
        }
        if (first_alive < 0) {
            memcpy(entry->detail, board->notes, sizeof(entry->detail));
            return;
        }
        if (now_us() > deadline_us) {
            blame(entry, first_alive, "a hang");
            return;
        }
        sigtimedwait(child_signal, NULL, &(struct timespec){.tv_sec = 1});
    }
}

static int run_processes(struct entry *entry)
{
    pid_t pids[MAX_SIDES] = {0}, runner = getpid();
    sigset_t child_signal;
    int lifeline[2], error = 0;

    if (pipe2(lifeline, O_CLOEXEC) < 0)
        return -errno;
    board->lifeline = lifeline[0];
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_signal, NULL);
    /* Some checks leave an orphan on purpose. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);

    for (int side = 0; side < self.processes && !error; side++) {
        pid_t pid = fork();

        if (pid == 0) {
            close(lifeline[1]);
            self.side = side;
            take_part(entry, runner);
        }
        if (pid < 0)
            error = -errno;
        else
            pids[side] = pid;
    }
    if (!error)
        supervise(entry, pids, &child_signal);

    for (int side = 0; side < MAX_SIDES; side++)
        if (pids[side])
            kill(pids[side], SIGKILL);
    close(lifeline[0]);
    close(lifeline[1]);
    for (int side = 0; side < MAX_SIDES; side++)
        if (pids[side])
            waitpid(pids[side], NULL, 0);
    while (waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    return error;
}

int run_entry(struct entry *entry, int patience_ms)
{
    unsigned flags = entry->check->flags;
    uint64_t start_us = now_us();
    pthread_barrierattr_t shared;

    self = (struct self){
        .processes = 1 + !!(flags & PAIR) + 2 * !!(flags & TRIO),
        .transport = entry->transport,
        .row = entry->row,
        .patience_ms = patience_ms,
    };
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return -errno;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, self.processes);
    pthread_barrierattr_destroy(&shared);

    int error = run_processes(entry);

    munmap(board, sizeof(*board));
    entry->seconds = (double)(now_us() - start_us) / 1e6;
    return error;
}
