#include "debug/fault_rules.h"

#include "base/errno_names.h"
#include "base/numbers.h"
#include "base/random.h"
#include "base/settings.h"
#include "wire/packet.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

#define SEPARATORS "; \t\n"
#define MAX_ERRNO  133

static const char *const kinds[] = {
    "drop",           "duplicate", "reorder",      "corrupt",        "delay",
    "rate",           "partition", "port-down",    "port-up",        "qp-fatal",
    "cq-fatal",       "srq-fatal", "device-fatal", "device-removal", "device-return",
    "address-change", "error",     "fail",         "clear",          NULL};

/* In the order of enum hca_status, and named after enum ibv_wc_status. */
static const char *const statuses[] = {"loc_len_err",
                                       "loc_qp_op_err",
                                       "loc_prot_err",
                                       "wr_flush_err",
                                       "mw_bind_err",
                                       "bad_resp_err",
                                       "loc_access_err",
                                       "rem_inv_req_err",
                                       "rem_access_err",
                                       "rem_op_err",
                                       "retry_exc_err",
                                       "rnr_retry_exc_err",
                                       NULL};

static const char *const operations[] = {"any", "send",     "write", "read", "atomic",
                                         "ack", "response", "cm",    NULL};

#define X(name) "ibv_" #name,
static const char *const verbs[] = {FAULT_VERBS(X) NULL};
#undef X

enum condition { PID, DEVICE, NODE, QP, NTH, EVERY, COUNT, CHANCE, OP, ERRNO };
static const char *const conditions[] = {"pid",   "device", "node", "qp",    "nth", "every",
                                         "count", "chance", "op",   "errno", NULL};

struct parser {
    const char *at; /* the word being read */
    char word[64];
    char expected[FAULT_PROBLEM_SIZE - 160];
};

static bool expect(struct parser *parser, const char *what)
{
    snprintf(parser->expected, sizeof(parser->expected), "%s", what);
    return false;
}

static void load_word(struct parser *parser)
{
    size_t length = strcspn(parser->at, ",=" SEPARATORS);

    snprintf(parser->word, sizeof(parser->word), "%.*s",
             length < sizeof(parser->word) ? (int)length : 0, parser->at);
}

/* Goes on to the next word, if `mark` leads to one. */
static bool step_over(struct parser *parser, char mark)
{
    const char *end = parser->at + strlen(parser->word);

    if (*end != mark)
        return false;
    parser->at = end + 1;
    load_word(parser);
    return true;
}

static bool step_to_value(struct parser *parser)
{
    return step_over(parser, '=') || expect(parser, "= and a value after this word");
}

static bool read_choice(struct parser *parser, const char *const *words, unsigned *choice)
{
    for (*choice = 0; words[*choice]; ++*choice)
        if (strcasecmp(words[*choice], parser->word) == 0)
            return true;

    size_t room = sizeof(parser->expected), used = 0;

    for (size_t i = 0; words[i] && used < room; i++)
        used += snprintf(parser->expected + used, room - used, "%s%s",
                         i ? (words[i + 1] ? ", " : " or ") : "", words[i]);
    return false;
}

static bool read_number(struct parser *parser, uint64_t least, uint64_t most, uint64_t *number)
{
    if (parse_integer(parser->word, number) && *number >= least && *number <= most)
        return true;
    snprintf(parser->expected, sizeof(parser->expected), "a number from %llu to %llu",
             (unsigned long long)least, (unsigned long long)most);
    return false;
}

static bool read_id(struct parser *parser, uint32_t least, uint32_t most, uint32_t *id)
{
    uint64_t number = 0;
    bool is_good = read_number(parser, least, most, &number);

    *id = number;
    return is_good;
}

static bool read_chance(struct parser *parser, double *chance)
{
    const char *rest = parse_decimal(parser->word, chance);

    if (rest && *rest == '%') {
        *chance /= 100;
        rest++;
    }
    return (rest && !*rest && *chance <= 1) ||
           expect(parser, "a probability from 0 to 1, or a percentage");
}

static bool read_delay(struct parser *parser, uint64_t *delay)
{
    static const char *const units[] = {"us", "ms", "s"};
    double amount, scale = MICROSECOND;
    const char *unit = parse_decimal(parser->word, &amount);

    for (size_t i = 0; unit && i < ARRAY_SIZE(units); i++, scale *= 1000) {
        if (strcmp(unit, units[i]) == 0 && amount * scale <= 3600.0 * SECOND) {
            *delay = amount * scale;
            return true;
        }
    }
    return expect(parser, "a time of at most an hour, such as 50us, 2ms or 1s");
}

/* A small b is a bit and a capital one a byte to some, and not to others. So neither will do. */
static bool read_rate(struct parser *parser, double *byte_time)
{
    static const char *const units[] = {"kbit", "mbit", "gbit"};
    double amount, scale = 1e3;
    const char *unit = parse_decimal(parser->word, &amount);

    for (size_t i = 0; unit && i < ARRAY_SIZE(units); i++, scale *= 1000) {
        if (strncasecmp(unit, units[i], 4) == 0 && (!unit[4] || strcasecmp(unit + 4, "/s") == 0) &&
            amount * scale >= 1e3) {
            *byte_time = 8.0 * SECOND / (amount * scale);
            return true;
        }
    }
    return expect(parser, "a rate of at least 1kbit, such as 500kbit, 10mbit or 1gbit");
}

static bool read_errno(struct parser *parser, int *error)
{
    for (*error = 1; *error <= MAX_ERRNO; ++*error)
        if (errno_symbol(*error) && strcasecmp(errno_symbol(*error), parser->word) == 0)
            return true;
    return expect(parser, "the name of an errno, such as ENOMEM");
}

static bool read_side(struct parser *parser, struct fault_rule *rule)
{
    struct in_addr ipv4;

    if (inet_pton(AF_INET, parser->word, &ipv4) == 1) {
        rule->side_address = wire_gid_from_ipv4(&ipv4);
        return true;
    }
    return inet_pton(AF_INET6, parser->word, &rule->side_address) == 1 ||
           read_id(parser, 1, INT32_MAX, &rule->side_process) ||
           !parse_node_name(rule->side_node, parser->word) ||
           expect(parser, "a pid, an IP address or the name of a node");
}

static bool read_node(struct parser *parser, char name[NODE_NAME_SIZE])
{
    const char *expected = parse_node_name(name, parser->word);

    return !expected || expect(parser, expected);
}

static bool read_value(struct parser *parser, struct fault_rule *rule)
{
    if (rule->kind <= FAULT_CORRUPT)
        return !step_over(parser, '=') || read_chance(parser, &rule->chance);

    switch (rule->kind) {
    case FAULT_DELAY:
        return step_to_value(parser) && read_delay(parser, &rule->delay);
    case FAULT_RATE:
        return step_to_value(parser) && read_rate(parser, &rule->byte_time);
    case FAULT_PARTITION:
        return !step_over(parser, '=') || read_side(parser, rule);
    case FAULT_ERROR:
        return step_to_value(parser) && read_choice(parser, statuses, &rule->choice);
    case FAULT_FAIL:
        return step_to_value(parser) && read_choice(parser, verbs, &rule->choice);
    default:
        return true;
    }
}

static bool condition_suits(enum condition condition, enum fault_kind kind)
{
    if (kind == FAULT_CLEAR || kind == FAULT_PARTITION)
        return kind == FAULT_CLEAR && condition == NODE;
    if (condition == ERRNO || condition == OP)
        return (condition == ERRNO) == (kind == FAULT_FAIL);
    if (kind == FAULT_RATE)
        return condition <= QP;
    return !fault_is_event(kind) || condition <= NTH;
}

static bool read_condition(struct parser *parser, struct fault_rule *rule)
{
    unsigned condition, operation;

    if (!read_choice(parser, conditions, &condition))
        return false;
    if (!condition_suits(condition, rule->kind))
        return expect(parser, "a condition that this kind of rule can have");
    if (!step_to_value(parser))
        return false;

    switch (condition) {
    case NODE:
        return read_node(parser, rule->node);
    case PID:
        return read_id(parser, 1, INT32_MAX, &rule->process);
    case DEVICE:
        return read_id(parser, 0, MAX_DEVICES - 1, &rule->device) && ++rule->device;
    case QP:
        return read_id(parser, 1, WIRE_24_BITS, &rule->qpn);
    case NTH:
        return read_number(parser, 1, INT64_MAX, &rule->nth);
    case EVERY:
        return read_number(parser, 1, INT64_MAX, &rule->every);
    case COUNT:
        return read_number(parser, 1, INT64_MAX, &rule->count);
    case CHANCE:
        return read_chance(parser, &rule->chance);
    case ERRNO:
        return read_errno(parser, &rule->error);
    default:
        if (!read_choice(parser, operations, &operation))
            return false;
        rule->operation = operation;
        return rule->kind < FAULT_PARTITION || operation <= FAULT_ON_ATOMIC ||
               expect(parser, "a kind of request: send, write, read or atomic");
    }
}

static bool read_rule(struct parser *parser, struct fault_rule *rule)
{
    unsigned kind;

    load_word(parser);
    if (!read_choice(parser, kinds, &kind))
        return false;
    *rule = (struct fault_rule){.kind = kind, .chance = 1, .error = ENOMEM};
    if (!read_value(parser, rule))
        return false;
    while (step_over(parser, ','))
        if (!read_condition(parser, rule))
            return false;
    if (fault_is_event(kind) || (rule->nth && !rule->count && !rule->every && rule->chance == 1))
        rule->count = 1;
    parser->at += strlen(parser->word);
    return *parser->at != '=' || expect(parser, "a comma, or the end of the rule");
}

bool fault_rules_parse(struct fault_rules *rules, const char *text,
                       char problem[FAULT_PROBLEM_SIZE])
{
    struct parser parser = {.at = text + strspn(text, SEPARATORS)};

    do {
        const char *start = parser.at;
        bool is_good = rules->count < FAULT_MAX_RULES
                           ? read_rule(&parser, &rules->rules[rules->count])
                           : expect(&parser, "at most 64 rules");

        if (!is_good) {
            snprintf(problem, FAULT_PROBLEM_SIZE, "bad fault rule '%.*s' at column %d: expected %s",
                     (int)MIN(strcspn(start, SEPARATORS), 100), start, (int)(parser.at - start) + 1,
                     parser.expected);
            return false;
        }
        rules->count++;
        parser.at += strspn(parser.at, SEPARATORS);
    } while (*parser.at);
    return true;
}

bool fault_applies(const struct fault_rule *rule, const struct fault_occasion *occasion)
{
    return (!rule->qpn || rule->qpn == occasion->qpn || rule->qpn == occasion->peer_qpn) &&
           (!rule->device || rule->device == occasion->device + 1) &&
           (!rule->operation || rule->operation == occasion->operation);
}

bool fault_strikes(const struct fault_rules *rules, struct fault_rule *rule)
{
    uint64_t number = ++rule->occasions, first = rule->nth ?: rule->every ?: 1;
    uint64_t draw[] = {rules->seed, rule - rules->rules, number};

    if (number < first || (number - first) % (rule->every ?: 1) ||
        (rule->count && rule->strikes == rule->count) ||
        (double)(hash_numbers(draw, ARRAY_SIZE(draw)) >> 11) * 0x1p-53 >= rule->chance)
        return false;
    rule->strikes++;
    return true;
}

const char *fault_kind_name(enum fault_kind kind)
{
    return kinds[kind];
}

const char *fault_verb_name(enum fault_verb verb)
{
    return verbs[verb];
}
