#include "base/settings.h"

#include "base/numbers.h"

#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MAX_FABRIC_NAME = 64, MAX_FABRIC_PATH = 1024 };

/* The position of `value` among NULL-terminated `words`, or -1. */
static int find_word(const char *const *words, const char *value)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(words[i], value) == 0)
            return i;
    return -1;
}

static const char *parse_fabric(struct settings *settings, const char *value)
{
    size_t length = strlen(value);

    if (!length || length > (strchr(value, '/') ? MAX_FABRIC_PATH : MAX_FABRIC_NAME))
        return "a name of 1 to 64 characters, or a directory (with a slash) of at most 1024";
    memcpy(settings->fabric, value, length + 1);
    return NULL;
}

/* A fault rule must be able to tell a node's name from a pid and from an address. */
const char *parse_node_name(char name[NODE_NAME_SIZE], const char *text)
{
    static const char allowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
                                  "0123456789.-_";
    size_t length = strspn(text, allowed);

    if (text[length] || length >= NODE_NAME_SIZE || length == strspn(text, "0123456789.-_"))
        return "a name of at most 63 letters, digits, dots, dashes and underscores, with a letter";
    for (size_t i = 0; i <= length; i++)
        name[i] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
    return NULL;
}

static const char *parse_node(struct settings *settings, const char *value)
{
    return parse_node_name(settings->node, value);
}

static const char *parse_link_layer(struct settings *settings, const char *value)
{
    int choice = find_word((const char *const[]){"roce", "infiniband", NULL}, value);

    if (choice < 0)
        return "roce or infiniband";
    settings->link_layer = choice;
    return NULL;
}

static const char *parse_manager(struct settings *settings, const char *value)
{
    int choice = find_word((const char *const[]){"internal", "external", NULL}, value);

    if (choice < 0)
        return "internal or external";
    settings->manager = MANAGER_INTERNAL + choice;
    return NULL;
}

static const char *parse_devices(struct settings *settings, const char *value)
{
    char *end;
    unsigned long count = strtoul(value, &end, 10);

    if (!isdigit((unsigned char)value[0]) || *end || count < 1 || count > MAX_DEVICES)
        return "a number from 1 to 16";
    settings->devices = count;
    return NULL;
}

static const char *parse_interface(char name[IF_NAMESIZE], const char *value)
{
    size_t length = strlen(value);

    if (!length || length >= IF_NAMESIZE)
        return "the name of a network interface";
    memcpy(name, value, length + 1);
    return NULL;
}

static const char *parse_net(struct settings *settings, const char *value)
{
    return parse_interface(settings->net, value);
}

static const char *parse_tap(struct settings *settings, const char *value)
{
    return parse_interface(settings->tap, value);
}

static const char *parse_link(struct settings *settings, const char *value)
{
    int choice = find_word((const char *const[]){"auto", "ring", "udp", NULL}, value);

    if (choice < 0)
        return "auto, ring or udp";
    settings->link = choice;
    return NULL;
}

static const char *parse_zero_copy(struct settings *settings, const char *value)
{
    settings->zero_copy = strcmp(value, "1") == 0;
    return settings->zero_copy || strcmp(value, "0") == 0 ? NULL : "0 or 1";
}

static const char *parse_log(struct settings *settings, const char *value)
{
    int level =
        find_word((const char *const[]){"quiet", "errors", "calls", "packets", NULL}, value);

    if (level < 0)
        return "quiet, errors, calls or packets";
    settings->log = level;
    return NULL;
}

static const char *parse_fault(struct settings *settings, const char *value)
{
    size_t length = strlen(value);

    if (!length || length >= sizeof(settings->faults))
        return "rules of 1 to 2047 characters in all";
    memcpy(settings->faults, value, length + 1);
    return NULL;
}

static const char *parse_seed(struct settings *settings, const char *value)
{
    return parse_integer(value, &settings->seed) ? NULL : "a number of at most 64 bits";
}

static const char *parse_time_scale(struct settings *settings, const char *value)
{
    const char *rest = parse_decimal(value, &settings->time_scale);

    if (!rest || *rest || settings->time_scale < 1e-6 || settings->time_scale > 1000)
        return "a factor from 0.000001 to 1000";
    return NULL;
}

static const char *parse_path(char path[PATH_MAX], const char *value)
{
    size_t length = strlen(value);

    if (!length || length >= PATH_MAX)
        return "the name of a file";
    memcpy(path, value, length + 1);
    return NULL;
}

static const char *parse_pcap(struct settings *settings, const char *value)
{
    return parse_path(settings->pcap, value);
}

static const char *parse_findings(struct settings *settings, const char *value)
{
    settings->strict = true;
    return parse_path(settings->findings, value);
}

static const char *parse_suppress(struct settings *settings, const char *value)
{
    return parse_path(settings->suppressions, value);
}

static const char *parse_replay(struct settings *settings, const char *value)
{
    return parse_path(settings->replay, value);
}

static const char *parse_annotate(struct settings *settings, const char *value)
{
    int choice = find_word((const char *const[]){"none", "github", "compiler", NULL}, value);

    if (choice < 0)
        return "github, compiler or none";
    settings->annotation = choice;
    return NULL;
}

static const char *parse_strict(struct settings *settings, const char *value)
{
    int choice = find_word((const char *const[]){"0", "1", NULL}, value);

    settings->strict = choice == 1;
    return choice < 0 ? "0 or 1" : NULL;
}

static const char *parse_strict_exit(struct settings *settings, const char *value)
{
    uint64_t status;

    if (!parse_integer(value, &status) || status < 1 || status > UINT8_MAX)
        return "an exit status from 1 to 255";
    settings->strict = true;
    settings->strict_exit = status;
    return NULL;
}

static const char *parse_profile(struct settings *settings, const char *value)
{
    int choice =
        find_word((const char *const[]){"none", "connectx-3", "connectx-5", "e810", NULL}, value);

    if (choice < 0)
        return "connectx-3, connectx-5, e810 or none";
    settings->profile = choice;
    return NULL;
}

static const char *parse_mlx5(struct settings *settings, const char *value)
{
    settings->mlx5 = strcmp(value, "1") == 0;
    return settings->mlx5 || strcmp(value, "0") == 0 ? NULL : "0 or 1";
}

static const char *parse_memlock(struct settings *settings, const char *value)
{
    struct rlimit limit;
    double amount = 0;
    const char *suffix = parse_decimal(value, &amount);
    int power = suffix ? find_word((const char *const[]){"", "K", "M", "G", NULL}, suffix) : -1;

    settings->limits_memlock = true;
    if (strcmp(value, "rlimit") == 0 && getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
        settings->memlock = limit.rlim_cur;
    else if (power >= 0 && (amount *= 1 << 10 * power) < 0x1p63)
        settings->memlock = amount;
    else
        return "a number of bytes, which K, M or G may follow; or rlimit";
    return NULL;
}

const struct setting setting_table[] = {
    {"fabric", "SOFTHCA_FABRIC", "NAME",
     "talk only to processes of this fabric; a name with a slash is a directory", parse_fabric},
    {"node", "SOFTHCA_NODE", "NAME", "be on this host of the fabric, which is made if need be",
     parse_node},
    {"link-layer", "SOFTHCA_LINK_LAYER", "roce|infiniband", "what the fabric speaks (roce)",
     parse_link_layer},
    {"sm", "SOFTHCA_SM", "internal|external",
     "InfiniBand's subnet manager; external: ports wait for OpenSM (internal)", parse_manager},
    {"devices", "SOFTHCA_DEVICES", "N", "offer N devices, softhca0 and up (1)", parse_devices},
    {"net", "SOFTHCA_NET", "IFACE", "put softhca0 on this interface's network, as RoCE v2",
     parse_net},
    {"tap", "SOFTHCA_TAP", "IFACE", "also connect raw packet QPs to this tap device", parse_tap},
    {"link", "SOFTHCA_LINK", "auto|ring|udp",
     "within a host; ring: no direct copies; udp: by --net (auto)", parse_link},
    {"zero-copy", "SOFTHCA_ZERO_COPY", NULL,
     "move registered pages onto shared memory, so that peers copy with memcpy", parse_zero_copy},
    {"log", "SOFTHCA_LOG", "LEVEL", "on standard error: quiet, errors, calls or packets (errors)",
     parse_log},
    {"profile", "SOFTHCA_PROFILE", "NAME", "take on the limits of connectx-3, connectx-5 or e810",
     parse_profile},
    {"mlx5", "SOFTHCA_MLX5", NULL, "be mlx5_0, a ConnectX-5 with libmlx5's direct verbs",
     parse_mlx5},
    {"memlock", "SOFTHCA_MEMLOCK", "SIZE",
     "limit registered memory: 64K, 8M, or rlimit for 'ulimit -l'", parse_memlock},
    {"strict", "SOFTHCA_STRICT", NULL,
     "be as awkward as the specification allows, and report latent bugs", parse_strict},
    {"strict-exit", "SOFTHCA_STRICT_EXIT", "N",
     "the same, and after a finding exit with N in place of 0", parse_strict_exit},
    {"findings", "SOFTHCA_FINDINGS", "FILE",
     "be strict, and add each finding to FILE as a line of JSON", parse_findings},
    {"annotate", "SOFTHCA_ANNOTATE", "STYLE",
     "also print findings for CI: github, compiler or none (github in its Actions)",
     parse_annotate},
    {"suppress", "SOFTHCA_SUPPRESS", "FILE", "keep quiet about the findings that FILE names",
     parse_suppress},
    {"replay", "SOFTHCA_REPLAY", "FILE", "follow a schedule that 'softhca explore' has written",
     parse_replay},
    {"fault", "SOFTHCA_FAULT", "RULE",
     "inject faults, as often as given; see 'softhca fault --help'", parse_fault},
    {"seed", "SOFTHCA_SEED", "N", "decides what faults strike by chance (0)", parse_seed},
    {"time-scale", "SOFTHCA_TIME_SCALE", "FACTOR", "multiply the retry timers of QPs (1)",
     parse_time_scale},
    {"pcap", "SOFTHCA_PCAP", "FILE", "capture all packets, for Wireshark", parse_pcap},
    {0},
};

/* Returns NULL, or why the settings do not go together. */
static const char *find_conflict(const struct settings *settings)
{
    if (settings->link == LINK_UDP && !*settings->net)
        return "--link udp needs --net IFACE; 'lo' keeps the packets on this host";
    if (*settings->net && settings->link_layer == LAYER_INFINIBAND)
        return "--net speaks RoCE v2, so it cannot go with --link-layer infiniband";
    if (*settings->net && *settings->node)
        return "--net cannot go with --node, which has no address on the network; give each node "
               "a network namespace";
    if (*settings->tap && settings->link_layer == LAYER_INFINIBAND)
        return "--tap carries Ethernet frames, so it cannot go with --link-layer infiniband";
    if (settings->manager && settings->link_layer != LAYER_INFINIBAND)
        return "--sm needs --link-layer infiniband";
    if (settings->mlx5 && settings->profile && settings->profile != PROFILE_CONNECTX_5)
        return "--mlx5 is a ConnectX-5, so it cannot go with another --profile";
    return NULL;
}

static const char *take_line(void *settings, char *line)
{
    const char *name = line_word(&line, "=");
    size_t length = strlen(line);

    /* The file looks like a shell's, so people quote its values. */
    if (length > 1 && strchr(SETTINGS_QUOTES, *line) && line[length - 1] == *line) {
        line[length - 1] = '\0';
        line++;
    }
    for (const struct setting *setting = setting_table; setting->option; setting++)
        if (strcasecmp(name, setting->variable) == 0)
            return *line ? setting->parse(settings, line) : NULL;
    return "a variable and its value, such as SOFTHCA_DEVICES=2";
}

const struct line_format settings_format = {"settings", 1, take_line};

static bool load_file(struct settings *settings)
{
    char problem[LINES_PROBLEM_SIZE];
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    bool is_good = access(SETTINGS_FILE, F_OK) ||
                   lines_read(&settings_format, SETTINGS_FILE, settings, problem);

    pthread_setcancelstate(cancel_state, NULL);
    if (!is_good)
        log_line(SETTINGS_FILE ": %s", problem);
    errno = saved_errno;
    return is_good;
}

int settings_load(struct settings *settings)
{
    *settings = (struct settings){.fabric = "default", .devices = 1, .log = LOG_ERRORS};
    if (strcmp(secure_getenv("GITHUB_ACTIONS") ?: "", "true") == 0)
        settings->annotation = ANNOTATE_GITHUB;
    if (!load_file(settings))
        return -EINVAL;

    for (const struct setting *setting = setting_table; setting->option; setting++) {
        const char *value = secure_getenv(setting->variable);
        const char *expected = value && *value ? setting->parse(settings, value) : NULL;

        if (expected) {
            log_line("%s is '%.80s': expected %s", setting->variable, value, expected);
            return -EINVAL;
        }
    }

    const char *conflict = find_conflict(settings);

    if (conflict)
        log_line("%s", conflict);
    if (settings->mlx5)
        settings->profile = PROFILE_CONNECTX_5;
    return conflict ? -EINVAL : 0;
}

static struct settings ours;
static bool ours_are_good;

static void load_ours(void)
{
    ours_are_good = settings_load(&ours) == 0;
    log_level = ours.log;
}

const struct settings *process_settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_ours);
    if (!ours_are_good)
        errno = EINVAL;
    return ours_are_good ? &ours : NULL;
}
