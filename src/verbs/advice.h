/* Log lines for mistakes that cause no completion and no event. */
#pragma once

#include "base/util.h"

#include <pthread.h>

struct qp;

/* Refuses a send because the queue is full. Logs an error if no slot can ever come free. */
RARE int refuse_full_send_queue(struct qp *qp);

/* Like pthread_cond_wait(), but says once, after a second, which call the destroy waits for. */
void wait_for_ack(pthread_cond_t *condition, pthread_mutex_t *mutex, const char *missing_call,
                  bool *has_said);
