/* Adopts fault rules, and applies those that do not act on packets in the injector. */
#include "adapter/faults.h"

#include "adapter/cm/service.h"
#include "adapter/injection.h"
#include "base/descriptor.h"
#include "base/errno_names.h"
#include "fabric/rule_file.h"

#include <stdio.h>
#include <unistd.h>

/* Where a rule comes from. */
enum origin { FROM_SETTINGS, FROM_BEFORE_JOINING, FROM_COMMAND };

atomic_bool faults_touch_calls;

static bool is_for_device(const struct fault_rule *rule, unsigned device)
{
    return !rule->device || rule->device == device + 1;
}

static bool is_node_of(const struct shard *shard, int member, const char *name)
{
    const struct node_table *table = shard->adapter->fabric.residence.table;

    return table && member >= 0 &&
           strncmp(table->nodes[nodes_of_member(table, member)].name, name, NODE_NAME_SIZE) == 0;
}

static bool is_for_our_node(const struct shard *shard, const struct fault_rule *rule)
{
    return !*rule->node || is_node_of(shard, shard->member.number, rule->node);
}

static void set_ports(struct shard *shard, const struct fault_rule *rule, bool is_up)
{
    const struct adapter_config *config = &shard->adapter->config;

    for (unsigned index = 0; index < config->port_count; index++)
        if (is_for_device(rule, index) && !config->ports[index]->is_removed &&
            port_set_disabled(config->ports[index], !is_up))
            adapter_port_changed(shard->adapter, config->ports[index],
                                 !rule->process && !rule->nth);
}

static void fail_qps(struct shard *shard, const struct fault_rule *rule, uint32_t qpn)
{
    struct shard_qp *qp;

    shards_held_for_each (held, shard)
        for (uint32_t cursor = 0; (qp = shard_qp_next(held, &cursor));)
            if (!qp->is_proxy && is_for_device(rule, qp->hca.shared->attributes.port) &&
                (!qpn || qpn == qp->hca.shared->qpn))
                hca_qp_fail_soon(&qp->hca, HCA_CAUSE_INJECTED);
}

/* As when a card is pulled out: its peers are told nothing. */
static void remove_device(struct shard *shard, struct port *port)
{
    if (port->is_removed)
        return;
    port->is_removed = true;
    port->removals++;
    faults_touch_calls = true;
    port_set_disabled(port, true);
    shard->adapter->config.face->break_down(shard, FAULT_DEVICE_REMOVAL, port->index, 0);
    cm_service_tell_ids(port->index, CM_DEVICE_REMOVAL);
}

static void return_device(struct port *port)
{
    if (atomic_exchange(&port->is_removed, false))
        port_set_disabled(port, false);
}

/* As when a bond fails over: the addresses stay, but are on another interface. */
static void change_address(struct shard *shard, const struct port *port)
{
    if (port->is_removed)
        return;
    shard->adapter->config.face->port_event(shard->adapter, port, PORT_GIDS_CHANGED);
    cm_service_tell_ids(port->index, CM_ADDRESS_CHANGE);
}

static void raise_on_device(struct shard *shard, enum fault_kind kind, struct port *port,
                            uint32_t qpn)
{
    if (kind == FAULT_DEVICE_REMOVAL)
        remove_device(shard, port);
    else if (kind == FAULT_DEVICE_RETURN)
        return_device(port);
    else if (kind == FAULT_ADDRESS_CHANGE)
        change_address(shard, port);
    else if (kind != FAULT_QP_FATAL)
        shard->adapter->config.face->break_down(shard, kind, port->index, qpn);
}

/* `qpn` narrows an event to a QP, or to the queues that it uses. */
static void raise_event(struct shard *shard, const struct fault_rule *rule, uint32_t qpn)
{
    log_call("fault: %s", fault_kind_name(rule->kind));
    if (rule->kind == FAULT_PORT_DOWN || rule->kind == FAULT_PORT_UP) {
        set_ports(shard, rule, rule->kind == FAULT_PORT_UP);
        return;
    }
    for (unsigned device = 0; device < shard->adapter->config.port_count; device++)
        if (is_for_device(rule, device))
            raise_on_device(shard, rule->kind, shard->adapter->config.ports[device], qpn);
    if (rule->kind == FAULT_QP_FATAL || rule->kind == FAULT_DEVICE_FATAL ||
        rule->kind == FAULT_DEVICE_REMOVAL)
        fail_qps(shard, rule, rule->kind == FAULT_QP_FATAL ? qpn : 0);
}

static enum fault_operation operation_of(const struct hca_send *send)
{
    if (send->operation == HCA_SEGMENTED_SEND)
        return FAULT_ON_SEND;
    if (send->operation >= HCA_FLUSH)
        return FAULT_ANY_OPERATION;
    return FAULT_ON_SEND + MIN(send->operation, HCA_COMPARE_SWAP);
}

static void examine(struct injection *injection, struct hca_qp *qp, const struct hca_send *send,
                    uint32_t qpn)
{
    struct fault_rules *rules = &injection->injector.rules;
    struct fault_occasion occasion = {
        .qpn = qpn,
        .device = qp->shared->attributes.port,
        .operation = operation_of(send),
    };

    for (struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++) {
        if (!(rule->kind == FAULT_ERROR || fault_is_event(rule->kind)) ||
            !fault_applies(rule, &occasion) || !fault_strikes(rules, rule))
            continue;
        qp->counters->injected_faults++;
        if (rule->kind == FAULT_ERROR)
            qp->requester.injected_status = rule->choice + 1;
        else
            raise_event(injection->shard, rule, occasion.qpn);
    }
}

const struct hca_send *faults_on_request(struct hca_qp *qp, uint32_t index,
                                         const struct hca_send *send, uint32_t qpn)
{
    struct shard *shard = container_of(qp->hca, struct shard, hca);
    struct hca_requester *requester = &qp->requester;

    if (!send || !shard->injection || index != requester->fresh || hca_qp_state(qp) != HCA_RTS)
        return send;
    if (requester->examined != index + 1) {
        requester->examined = index + 1;
        requester->injected_status = HCA_SUCCESS;
        examine(shard->injection, qp, send, qpn);
    }
    if (!requester->injected_status)
        return qp->failing ? NULL : send;
    shard->injection->failing_send = *send;
    shard->injection->failing_send.flags |= HCA_MALFORMED;
    return &shard->injection->failing_send;
}

/* Replaces the face's. */
static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    const struct adapter_face *face =
        container_of(qp->hca, struct shard, hca)->adapter->config.face;

    return faults_on_request(qp, index, face->hca.send_at(qp, index), qp->shared->qpn);
}

int faults_on_call(struct shard *shard, enum fault_verb verb, unsigned device, uint32_t qpn)
{
    struct injection *injection = shard->injection;
    struct fault_occasion occasion = {.qpn = qpn, .device = device};
    int error = 0;

    for (unsigned i = 0; injection && i < injection->injector.rules.count; i++) {
        struct fault_rule *rule = &injection->injector.rules.rules[i];

        if (rule->kind == FAULT_FAIL && rule->choice == verb && fault_applies(rule, &occasion) &&
            fault_strikes(&injection->injector.rules, rule))
            error = rule->error;
    }
    if (error) {
        shard->hca.counters[device].injected_faults++;
        log_call("fault: %s fails with %s", fault_verb_name(verb), errno_symbol(error));
    }
    return -error;
}

/* An address of this host stands for its device, whichever of the GIDs a path has. */
static bool is_at(const struct fault_rule *rule, const struct wire_gid *end)
{
    const struct device *device = device_with_gid(end);

    return rule->side_device ? device && device->port.index + 1U == rule->side_device
                             : wire_gid_equal(&rule->side_address, end);
}

static bool is_across(const struct shard *shard, const struct fault_rule *rule,
                      const struct wire_path *path, const struct link_peer *peer)
{
    if (*rule->side_node)
        return is_node_of(shard, shard->member.number, rule->side_node) !=
               is_node_of(shard, peer ? peer->member : -1, rule->side_node);
    if (!wire_gid_is_zero(&rule->side_address)) {
        bool is_inside = is_at(rule, &path->local);

        if (is_inside != is_at(rule, &path->remote))
            return true;
        /* If nothing can be reached outside the address, each of its processes counts as a host. */
        if (!is_inside || shard->adapter->config.port_count > 1 ||
            (shard->network && !process_devices(NULL)->is_loopback))
            return false;
    }

    /* Another host is 0, and a member in another pid namespace is no process that we know. */
    pid_t other = peer && peer->member >= 0 ? peer->process ?: -1 : 0;
    pid_t self = getpid(), side = (pid_t)rule->side_process ?: self;

    return (self == side) != (other == side);
}

bool faults_cut_off(const struct injection *injection, const struct wire_path *path,
                    const struct link_peer *peer)
{
    const struct fault_rules *rules = &injection->injector.rules;

    for (const struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++)
        if (rule->kind == FAULT_PARTITION && is_across(injection->shard, rule, path, peer))
            return true;
    return injection->shard->adapter->config.ports[path->port]->is_disabled;
}

bool faults_cut_off_node(const struct shard *shard, unsigned node)
{
    const struct residence *residence = &shard->adapter->fabric.residence;
    const struct fault_rules *rules = shard->injection ? &shard->injection->injector.rules : NULL;

    for (unsigned i = 0; rules && node != residence->node && i < rules->count; i++) {
        const char *name = rules->rules[i].side_node;
        int side = *name ? nodes_with_name(residence->table, name) : -ENOENT;

        if (side == (int)node || side == (int)residence->node)
            return true;
    }
    return false;
}

bool fault_suits_card(const struct fault_rule *rule)
{
    return rule->kind != FAULT_FAIL && rule->kind != FAULT_RATE && rule->operation != FAULT_ON_CM &&
           (rule->kind < FAULT_CQ_FATAL || !fault_is_event(rule->kind));
}

/* With a node, forgets only the rules that name it. */
static void clear(struct injection *injection, const struct fault_rule *command)
{
    struct fault_rules *rules = &injection->injector.rules;
    unsigned kept = 0;

    for (unsigned i = 0; *command->node && i < rules->count; i++)
        if (strcmp(rules->rules[i].node, command->node) != 0 &&
            strcmp(rules->rules[i].side_node, command->node) != 0)
            rules->rules[kept++] = rules->rules[i];
    rules->count = kept;
    if (!is_for_our_node(injection->shard, command))
        return;
    for (unsigned index = 0; index < injection->shard->adapter->config.port_count; index++)
        return_device(injection->shard->adapter->config.ports[index]);
    set_ports(injection->shard, command, true);
}

/* An address stands for its node if that is named, or if packets do not carry IP addresses. */
static void settle_side(const struct shard *shard, struct fault_rule *rule)
{
    const struct residence *residence = &shard->adapter->fabric.residence;
    unsigned ignored;

    if (wire_gid_is_zero(&rule->side_address))
        return;

    int node = residence->table
                   ? nodes_with_named_address(residence->table, &rule->side_address, &ignored)
                   : -ENOENT;
    const struct device *side = cm_device_of(&rule->side_address);

    if (node < 0 && residence->subnet)
        node = nodes_with_address(residence->table, &rule->side_address);
    if (node >= 0)
        nodes_name(residence->table, node, rule->side_node);
    rule->side_device = side ? side->port.index + 1 : 0;
}

static void adopt(struct injection *injection, struct fault_rule rule, enum origin origin)
{
    struct fault_rules *rules = &injection->injector.rules;
    struct shard *shard = injection->shard;
    /* Such an event leaves no state behind for a newcomer, and needs objects to strike. */
    bool is_fleeting = (rule.kind >= FAULT_QP_FATAL && rule.kind <= FAULT_DEVICE_FATAL) ||
                       rule.kind == FAULT_ADDRESS_CHANGE;

    if ((rule.process && (pid_t)rule.process != getpid()) ||
        (rule.kind != FAULT_CLEAR && !is_for_our_node(shard, &rule)) ||
        (is_fleeting && !rule.nth && origin == FROM_BEFORE_JOINING) ||
        (shard->adapter->config.is_card && !fault_suits_card(&rule)))
        return;
    if (rule.kind == FAULT_CLEAR) {
        clear(injection, &rule);
    } else if (fault_is_event(rule.kind) && !rule.nth && (origin == FROM_COMMAND || !is_fleeting)) {
        raise_event(shard, &rule, rule.qpn);
    } else if (rules->count == FAULT_MAX_RULES) {
        log_error("%d fault rules are in force, so another is ignored: 'softhca fault clear' "
                  "makes room",
                  FAULT_MAX_RULES);
    } else {
        settle_side(shard, &rule);
        rules->rules[rules->count++] = rule;
        faults_touch_calls |= rule.kind == FAULT_FAIL;
        shards_held_for_each (held, shard) {
            held->engine_face.send_at = send_at;
            held->hca.never_predicts = true; /* a predicted request is not fetched by send_at() */
        }
    }
}

static int adopt_text(struct injection *injection, const char *text, enum origin origin)
{
    struct fault_rules given = {0};
    char problem[FAULT_PROBLEM_SIZE];

    if (!fault_rules_parse(&given, text, problem)) {
        log_line("%s", problem);
        return -EINVAL;
    }
    for (unsigned i = 0; i < given.count; i++)
        adopt(injection, given.rules[i], origin);
    return 0;
}

static void read_rule_file(struct shard *shard, enum origin origin)
{
    struct injection *injection = shard->injection;
    char line[MAX_FAULT_TEXT + 1], *end;
    ssize_t size;

    if (!injection || injection->rule_file < 0) {
        int fd = rule_file_open(&shard->adapter->fabric, false);

        if (fd < 0)
            return;
        if (rule_file_is_empty(fd) || !(injection = injection_start(shard))) {
            descriptor_close(fd);
            return;
        }
        injection->rule_file = fd;
    }
    while (descriptor_is_kept(injection->rule_file) &&
           (size = pread(injection->rule_file, line, sizeof(line), injection->rules_read)) > 0 &&
           (end = memchr(line, '\n', size))) {
        *end = '\0';
        injection->rules_read += end + 1 - line;
        adopt_text(injection, line, origin);
    }
}

void faults_catch_up(struct shard *shard)
{
    read_rule_file(shard, FROM_COMMAND);
}

int faults_init(struct shard *shard)
{
    const char *text = shard->adapter->config.settings->faults;
    int error = 0;

    if (*text)
        error =
            injection_start(shard) ? adopt_text(shard->injection, text, FROM_SETTINGS) : -ENOMEM;
    if (!error && shard->adapter->config.joins_fabric)
        read_rule_file(shard, FROM_BEFORE_JOINING);
    return error;
}
