#include "card/mlx4/tap.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "card/mlx4/qp.h"
#include "card/mlx4/roce.h"
#include "debug/capture.h"
#include "hca/sequence.h"

#include <errno.h>
#include <stdlib.h>

static uint16_t generation_of(const struct qp *qp)
{
    return sequence_generation(sequence_load(qp->engine.shared));
}

static int emit(struct injector *line, const struct outbound *outbound)
{
    struct card_tap *tap = container_of(line, struct card_tap, line);
    struct qp *qp = tap->card->port.open ? qp_find(tap->card, outbound->qpn) : NULL;

    /* A packet that was held is lost with its QP's connection. */
    if (!qp || generation_of(qp) != outbound->generation)
        return 0;
    tap->is_emitting = true;

    int error = roce_transmit(&qp->engine, outbound->path, outbound->packet, outbound->pieces,
                              outbound->piece_count);

    tap->is_emitting = false;
    return error;
}

int card_tap_transmit(struct card_tap *tap, uint32_t qpn, const struct wire_path *path,
                      const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct port_counters *counters = &tap->card->statistics.engine;
    const struct qp *qp = qp_find(tap->card, qpn);

    return injector_send(&tap->line,
                         &(struct outbound){qpn, 0, qp ? generation_of(qp) : 0, path, packet,
                                            pieces, count, &counters->injected_faults,
                                            &counters->icrc_errors},
                         clock_now());
}

uint64_t card_tap_advance(struct card *card, uint64_t now)
{
    return card->tap ? injector_advance(&card->tap->line, now) : TIME_NEVER;
}

void card_tap_record(const struct card *card, const uint8_t *frame, size_t size)
{
    if (card->tap && card->tap->capture >= 0)
        capture_frame(card->tap->capture, frame, size);
}

static int read_rules(struct fault_rules *rules, const char *text)
{
    char problem[FAULT_PROBLEM_SIZE];

    if (!fault_rules_parse(rules, text, problem)) {
        log_line("%s", problem);
        return -EINVAL;
    }
    for (const struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++) {
        if (rule->kind > FAULT_DELAY || rule->process || rule->operation == FAULT_ON_CM) {
            log_line("a card takes only the fault rules drop, duplicate, reorder, corrupt and "
                     "delay, without pid or op=cm");
            return -EINVAL;
        }
    }
    return 0;
}

int card_tap_open(struct card *card, const struct settings *settings)
{
    card->hca.time_scale = settings->time_scale;
    if (!*settings->faults && !*settings->pcap)
        return 0;

    struct card_tap *tap = card->tap = malloc(sizeof(*tap));

    if (!tap) {
        log_line("out of memory");
        return -ENOMEM;
    }
    *tap = (struct card_tap){
        .card = card,
        .line = {.rules.seed = settings->seed, .capture = -1, .emit = emit},
        .capture = -1,
    };
    list_init(&tap->line.held);
    if (*settings->pcap && (tap->capture = capture_open_afresh(settings->pcap)) < 0)
        return tap->capture;
    if (*settings->pcap && (tap->capture = descriptor_keep(tap->capture)) < 0)
        return -errno;
    return *settings->faults ? read_rules(&tap->line.rules, settings->faults) : 0;
}

/* The port is closed by now, so what is held is only freed. */
void card_tap_close(struct card *card)
{
    card_tap_advance(card, TIME_NEVER - SECOND);
    if (card->tap)
        descriptor_close(card->tap->capture);
    free(card->tap);
}
