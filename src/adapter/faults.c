/* Taking on fault rules, and those that strike elsewhere than on the line. */
#include "adapter/faults.h"

#include "adapter/cm/address.h"
#include "adapter/injection.h"
#include "adapter/interface.h"
#include "base/descriptor.h"
#include "base/errno_names.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RULE_FILE "faults"

/* Where a rule comes from. */
enum origin { FROM_SETTINGS, FROM_BEFORE_JOINING, FROM_COMMAND };

atomic_bool faults_touch_calls;

static bool is_for_device(const struct fault_rule *rule, unsigned device)
{
    return !rule->device || rule->device == device + 1;
}

static void set_ports(struct shard *shard, const struct fault_rule *rule, bool is_up)
{
    struct device *devices = process_devices(NULL);

    for (unsigned index = 0; index < shard->settings->devices; index++)
        if (is_for_device(rule, index) && atomic_exchange(&devices[index].is_up, is_up) != is_up)
            host_announce_port(shard, &devices[index], !rule->process && !rule->nth);
}

static void fail_qps(struct shard *shard, const struct fault_rule *rule, uint32_t qpn)
{
    struct shard_qp *qp;

    for (uint32_t cursor = 0; (qp = shard_qp_next(shard, &cursor));)
        if (!qp->is_proxy && is_for_device(rule, qp->hca.shared->attributes.port) &&
            (!qpn || qpn == qp->hca.shared->qpn))
            hca_qp_fail_soon(&qp->hca, HCA_CAUSE_INJECTED);
}

/* `qpn` narrows an event to a QP, or to the queues that it uses. */
static void raise_event(struct shard *shard, const struct fault_rule *rule, uint32_t qpn)
{
    log_call("fault: %s", fault_kind_name(rule->kind));
    if (rule->kind == FAULT_PORT_DOWN || rule->kind == FAULT_PORT_UP) {
        set_ports(shard, rule, rule->kind == FAULT_PORT_UP);
        return;
    }
    for (unsigned device = 0; device < shard->settings->devices; device++)
        if (rule->kind != FAULT_QP_FATAL && is_for_device(rule, device))
            shard->face->break_down(shard, rule->kind, device, qpn);
    if (rule->kind == FAULT_QP_FATAL || rule->kind == FAULT_DEVICE_FATAL)
        fail_qps(shard, rule, rule->kind == FAULT_QP_FATAL ? qpn : 0);
}

static enum fault_operation operation_of(const struct hca_send *send)
{
    if (send->operation >= HCA_INVALIDATE)
        return FAULT_ANY_OPERATION;
    return FAULT_ON_SEND + MIN(send->operation, HCA_COMPARE_SWAP);
}

static void examine(struct tap *tap, struct hca_qp *qp, const struct hca_send *send)
{
    struct fault_rules *rules = &tap->line.rules;
    struct fault_occasion occasion = {
        .qpn = qp->shared->qpn,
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
            raise_event(&tap->adapter->shard, rule, occasion.qpn);
    }
}

/* Stands in for the face's, to see each request once before it starts. */
static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    struct adapter *adapter = container_of(qp->hca, struct adapter, shard.hca);
    const struct hca_send *send = adapter->shard.face->hca.send_at(qp, index);
    struct hca_requester *requester = &qp->requester;

    if (!send || index != requester->fresh || hca_qp_state(qp) != HCA_RTS)
        return send;
    if (requester->examined != index + 1) {
        requester->examined = index + 1;
        requester->injected_status = HCA_SUCCESS;
        examine(adapter->tap, qp, send);
    }
    if (!requester->injected_status)
        return qp->failing ? NULL : send;
    adapter->tap->doomed = *send;
    adapter->tap->doomed.flags |= HCA_MALFORMED;
    return &adapter->tap->doomed;
}

int faults_on_call(struct shard *shard, enum fault_verb verb, unsigned device, uint32_t qpn)
{
    struct tap *tap = adapter_of(shard)->tap;
    struct fault_occasion occasion = {.qpn = qpn, .device = device};
    int error = 0;

    for (unsigned i = 0; tap && i < tap->line.rules.count; i++) {
        struct fault_rule *rule = &tap->line.rules.rules[i];

        if (rule->kind == FAULT_FAIL && rule->choice == verb && fault_applies(rule, &occasion) &&
            fault_strikes(&tap->line.rules, rule))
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

    return rule->side_device ? device && device->index + 1U == rule->side_device
                             : wire_gid_equal(&rule->side_address, end);
}

static bool is_across(const struct shard *shard, const struct fault_rule *rule,
                      const struct wire_path *path, pid_t other)
{
    if (!wire_gid_is_zero(&rule->side_address)) {
        bool is_inside = is_at(rule, &path->local);

        if (is_inside != is_at(rule, &path->remote))
            return true;
        /* Where the address has no "rest" to be parted from, its processes play the hosts. */
        if (!is_inside || shard->settings->devices > 1 ||
            (*shard->settings->net && !process_devices(NULL)->is_loopback))
            return false;
    }

    pid_t self = getpid(), side = (pid_t)rule->side_process ?: self;

    return (self == side) != (other == side);
}

bool faults_cut_off(const struct tap *tap, const struct wire_path *path, pid_t process)
{
    const struct fault_rules *rules = &tap->line.rules;

    for (const struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++)
        if (rule->kind == FAULT_PARTITION && is_across(&tap->adapter->shard, rule, path, process))
            return true;
    return !process_devices(NULL)[path->port].is_up;
}

static void adopt(struct tap *tap, struct fault_rule rule, enum origin origin)
{
    struct fault_rules *rules = &tap->line.rules;
    struct shard *shard = &tap->adapter->shard;
    bool is_fatal = rule.kind >= FAULT_QP_FATAL && rule.kind <= FAULT_DEVICE_FATAL;

    if ((rule.process && (pid_t)rule.process != getpid()) ||
        (is_fatal && !rule.nth && origin == FROM_BEFORE_JOINING))
        return;
    if (rule.kind == FAULT_CLEAR) {
        rules->count = 0;
        set_ports(shard, &rule, true);
    } else if (fault_is_event(rule.kind) && !rule.nth && (origin == FROM_COMMAND || !is_fatal)) {
        raise_event(shard, &rule, rule.qpn);
    } else if (rules->count == FAULT_MAX_RULES) {
        log_error("%d fault rules are in force, so another is ignored: 'softhca fault clear' "
                  "makes room",
                  FAULT_MAX_RULES);
    } else {
        const struct device *side =
            wire_gid_is_zero(&rule.side_address) ? NULL : cm_device_of(&rule.side_address);

        rule.side_device = side ? side->index + 1 : 0;
        rules->rules[rules->count++] = rule;
        faults_touch_calls |= rule.kind == FAULT_FAIL;
        tap->adapter->engine_face.send_at = send_at;
    }
}

static int adopt_text(struct tap *tap, const char *text, enum origin origin)
{
    struct fault_rules given = {0};
    char problem[FAULT_PROBLEM_SIZE];

    if (!fault_rules_parse(&given, text, problem)) {
        log_line("%s", problem);
        return -EINVAL;
    }
    for (unsigned i = 0; i < given.count; i++)
        adopt(tap, given.rules[i], origin);
    return 0;
}

int faults_open_file(const struct fabric *fabric, bool may_create)
{
    int flags = O_RDWR | O_APPEND | O_CLOEXEC | O_NOFOLLOW | (may_create ? O_CREAT : 0);
    int fd = descriptor_keep(openat(fabric->directory, RULE_FILE, flags, 0600));

    if (fd < 0)
        return -errno;
    /* Whoever has it alone is emptying it, so a reader misses nothing by not waiting. */
    if ((flock(fd, LOCK_EX | LOCK_NB) == 0 && ftruncate(fd, 0)) ||
        flock(fd, LOCK_SH | (may_create ? 0 : LOCK_NB))) {
        int error = -errno;

        descriptor_close(fd);
        return error;
    }
    return fd;
}

static bool has_content(int directory, const char *path)
{
    struct stat status;

    return fstatat(directory, path, &status, AT_EMPTY_PATH) == 0 && status.st_size;
}

static void read_rule_file(struct adapter *adapter, enum origin origin)
{
    struct tap *tap = adapter->tap;
    char line[MAX_FAULT_TEXT + 1], *end;
    ssize_t size;

    if (!tap || tap->rule_file < 0) {
        int fd = faults_open_file(&adapter->shard.fabric, false);

        if (fd < 0)
            return;
        if (!has_content(fd, "") || !(tap = tap_start(adapter))) {
            descriptor_close(fd);
            return;
        }
        tap->rule_file = fd;
    }
    while (descriptor_is_kept(tap->rule_file) &&
           (size = pread(tap->rule_file, line, sizeof(line), tap->rules_read)) > 0 &&
           (end = memchr(line, '\n', size))) {
        *end = '\0';
        tap->rules_read += end + 1 - line;
        adopt_text(tap, line, origin);
    }
}

void faults_catch_up(struct adapter *adapter)
{
    read_rule_file(adapter, FROM_COMMAND);
}

int faults_init(struct adapter *adapter)
{
    const char *text = adapter->shard.settings->faults;
    int error = 0;

    if (*text)
        error = tap_start(adapter) ? adopt_text(adapter->tap, text, FROM_SETTINGS) : -ENOMEM;
    if (!error)
        read_rule_file(adapter, FROM_BEFORE_JOINING);
    return error;
}

bool faults_may_be_waiting(const struct settings *settings)
{
    char directory[PATH_MAX], path[PATH_MAX + sizeof(RULE_FILE) + 1];

    fabric_path(settings, directory);
    snprintf(path, sizeof(path), "%s/" RULE_FILE, directory);
    return *settings->faults || has_content(AT_FDCWD, path);
}
