/* The text of fault rules, and packets through an injector that obeys them. */
#include "base/errno_names.h"
#include "fuzz.h"

#include "base/settings.h"
#include "debug/injector.h"
#include "hca/work.h"

#include <errno.h>
#include <stdlib.h>

enum { STEP_RULES, STEP_PACKETS, STEP_TIME, STEP_BLOCK, STEP_KINDS };
enum { MAX_BURST = 8 };

const unsigned target_kinds = STEP_KINDS;

static struct injector injector;
static struct hca_qp senders[256];
static struct hca_qp_shared states[256];

static struct {
    uint64_t now;
    struct port_counters counters;
    bool is_blocked;
    unsigned sent;
    uint8_t arrivals[MAX_STEPS * MAX_BURST]; /* by PSN */
} run;

static int emit(struct injector *from, const struct outbound *outbound)
{
    (void)from;
    if (run.is_blocked)
        return -EAGAIN;
    REQUIRE(outbound->piece_count == 1 && outbound->pieces->iov_len == sizeof(uint32_t));
    REQUIRE(load_be32(outbound->pieces->iov_base) == outbound->packet->psn);
    run.arrivals[outbound->packet->psn]++;
    return 0;
}

static void check_rule(const struct fault_rule *rule)
{
    REQUIRE(rule->kind <= FAULT_CLEAR && fault_kind_name(rule->kind));
    REQUIRE(rule->chance >= 0 && rule->chance <= 1 && rule->delay <= 3600 * SECOND);
    REQUIRE(rule->device <= MAX_DEVICES && rule->qpn <= WIRE_24_BITS);
    REQUIRE(rule->operation <= FAULT_ON_CM && errno_symbol(rule->error));
    REQUIRE(rule->kind != FAULT_FAIL || fault_verb_name(rule->choice));
    REQUIRE(rule->kind != FAULT_ERROR || rule->choice < HCA_RNR_RETRIES_EXCEEDED);
    REQUIRE(!rule->count || rule->strikes <= rule->count);
    REQUIRE(rule->strikes <= rule->occasions);
}

static void parse(struct input *input)
{
    char *text = (char *)take_block(input, input->size + 1), problem[FAULT_PROBLEM_SIZE] = "";
    unsigned before = injector.rules.count;

    if (fault_rules_parse(&injector.rules, text, problem))
        REQUIRE(injector.rules.count > before && !*problem);
    else
        REQUIRE(strstr(problem, ": expected ") && strlen(problem) < sizeof(problem) - 1);
    REQUIRE(injector.rules.count <= FAULT_MAX_RULES);
    free(text);
}

static void send_packets(struct input *input)
{
    uint8_t payload[sizeof(uint32_t)];
    struct wire_packet packet = {.opcode = take(input, 1), .length = sizeof(payload)};
    struct wire_path path = {.port = take(input, 1) % MAX_DEVICES};
    struct iovec piece = {payload, sizeof(payload)};
    uint32_t qpn = take(input, 1);

    states[qpn].qpn = qpn;
    senders[qpn].shared = &states[qpn];
    packet.dest_qpn = take(input, 1);
    for (unsigned count = 1 + take(input, 1) % MAX_BURST; count; count--) {
        struct outbound outbound = {&senders[qpn], 0, &path, &packet, &piece, 1, &run.counters};

        packet.psn = run.sent;
        store_be32(payload, packet.psn);
        if (injector_send(&injector, &outbound, run.now) == 0)
            run.sent++;
        else
            REQUIRE(!run.arrivals[packet.psn]);
    }
}

void target_prepare(void)
{
    injector.capture = -1;
    injector.emit = emit;
    list_init(&injector.held);
}

void target_start(void)
{
    memset(&run, 0, sizeof(run));
    injector.rules.count = 0;
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_RULES) {
        parse(input);
    } else if (kind == STEP_PACKETS) {
        send_packets(input);
    } else if (kind == STEP_TIME) {
        run.now += 1ULL << take(input, 1) % 44;
        REQUIRE(injector_advance(&injector, run.now) > run.now);
    } else {
        run.is_blocked = take(input, 1) & 1;
    }
}

/* Packets vanish or multiply only as often as a rule has struck. */
void target_finish(void)
{
    uint64_t strikes[FAULT_CLEAR + 1] = {0}, lost = 0, doubled = 0;

    run.is_blocked = false;
    REQUIRE(injector_advance(&injector, TIME_NEVER - SECOND) == TIME_NEVER);
    REQUIRE(!injector.held_count && !injector.overtaken);
    for (unsigned i = 0; i < injector.rules.count; i++) {
        check_rule(&injector.rules.rules[i]);
        strikes[injector.rules.rules[i].kind] += injector.rules.rules[i].strikes;
    }
    for (unsigned psn = 0; psn < run.sent; psn++) {
        REQUIRE(run.arrivals[psn] <= 2);
        lost += run.arrivals[psn] == 0;
        doubled += run.arrivals[psn] == 2;
    }
    REQUIRE(lost <= strikes[FAULT_DROP] + strikes[FAULT_CORRUPT]);
    REQUIRE(doubled <= strikes[FAULT_DUPLICATE]);
}

static void play_rules(const char *text)
{
    unsigned before = injector.rules.count;

    put_bytes(text, strlen(text));
    play(STEP_RULES);
    EXPECT(injector.rules.count > before);
}

static void packet_rules(void)
{
    play_rules("drop=10%,op=send,qp=0x41;duplicate,every=3,count=5");
    play_rules("reorder=.5,device=0 corrupt,nth=7,op=ack");
    play_rules("delay=2ms,chance=0.25,op=cm");
    PLAY(STEP_PACKETS, WIRE_SEND_ONLY, 0, 0x41, 0x42, 7);
    PLAY(STEP_BLOCK, 1);
    PLAY(STEP_PACKETS, WIRE_ACK, 0, 0x42, 0x41, 7);
    PLAY(STEP_BLOCK, 0);
    PLAY(STEP_PACKETS, WIRE_UD | WIRE_SEND_ONLY, 0, 1, 1, 7);
    PLAY(STEP_TIME, 22);
    EXPECT(run.counters.injected_faults);
}

static void other_rules(void)
{
    play_rules("partition;partition=192.0.2.1;partition=fe80::1;partition=77");
    play_rules("port-down,nth=5,pid=9;port-up;qp-fatal,qp=7;cq-fatal;srq-fatal;device-fatal");
    play_rules(
        "device-removal,device=1;device-return;address-change,nth=2;rate=1.5Mbit/s,op=write");
    play_rules("error=rem_access_err,op=write;fail=ibv_reg_mr,errno=EPERM;clear");
}

void target_make_seeds(void)
{
    seed("packet-rules", packet_rules);
    seed("other-rules", other_rules);
}
