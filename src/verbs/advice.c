#include "verbs/advice.h"

#include "verbs/qp.h"

#include <time.h>

static bool holds_signaled_request(const struct send_queue *queue)
{
    for (uint32_t age = 0; age < queue->depth; age++)
        if (send_slot_at(queue, queue->freed + queue->depth - 1 - age)->send.flags & HCA_SIGNALED)
            return true;
    return false;
}

int refuse_full_send_queue(struct qp *qp)
{
    /* In a state that flushes, unsignaled requests complete too. */
    if (qp->sends.depth && !qp->has_explained_full &&
        qp->sends.posted - qp->sends.freed == qp->sends.depth &&
        hca_qp_state(&qp->engine.hca) == HCA_RTS && !holds_signaled_request(&qp->sends)) {
        qp->has_explained_full = true;
        log_error("QP %#x: all %u send slots hold unsignaled requests, so none can come free: "
                  "set IBV_SEND_SIGNALED on at least one in %u, and poll it",
                  qp->ibv.qp_num, qp->sends.depth, qp->sends.depth);
    }
    return qp_refuse(qp, ENOMEM, "all %u send slots are taken; only polling frees them",
                     qp->sends.depth);
}

void wait_for_ack(pthread_cond_t *condition, pthread_mutex_t *mutex, const char *missing_call,
                  bool *has_said)
{
    struct timespec deadline;

    if (*has_said) {
        pthread_cond_wait(condition, mutex);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    if (pthread_cond_timedwait(condition, mutex, &deadline) != ETIMEDOUT)
        return;
    log_error("a destroy waits for events that were taken and not acknowledged: call %s first",
              missing_call);
    *has_said = true;
}
