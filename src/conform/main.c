/* softhca conform: the command line. */
#include "conform/device.h"
#include "conform/report.h"
#include "conform/runner.h"

#include <getopt.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { EXIT_CANNOT_RUN = 2, MAX_EXCLUSIONS = 256 };

static const char help[] =
    "Usage: softhca conform [OPTION...] [PATTERN...]\n"
    "Check an RDMA device against the rules of the verbs and connection manager APIs.\n"
    "To check softhca itself: softhca run softhca conform\n"
    "\n"
    "A PATTERN is a group (flush), a check (data/read.rc) or a shell pattern ('*.ud').\n"
    "Without one, everything runs but the groups huge and soak.\n"
    "\n"
    "  -d, --device NAME      the device (default: the first)\n"
    "  -i, --port N           its port (default: 1)\n"
    "  -g, --gid-index N      the source GID (default: RoCE v2 over IPv4, if there is one)\n"
    "  -a, --address IP       the device's own address, for the connection manager\n"
    "                         (default: the one in the GID)\n"
    "  -x, --exclude PATTERN  leave these checks out; may be repeated\n"
    "  -t, --timeout SECONDS  how long to wait for anything that must happen (default: 10)\n"
    "  -l, --list             print the names of the checks, and run none\n"
    "  -v, --verbose          print each check's rule and source\n"
    "      --json             print JSON in place of text\n"
    "      --junit FILE       also write JUnit XML to FILE\n"
    "  -h, --help             print this help\n"
    "\n"
    "Exit status: 0 if no check failed, 1 if one did, 2 if the checks could not be run.\n";

static struct {
    struct target target;
    const char *exclusions[MAX_EXCLUSIONS];
    int exclusion_count;
    int timeout_seconds;
    bool list, verbose, json;
    const char *junit_path;
} options = {.target = {.port = 1, .gid_index = -1}, .timeout_seconds = 10};

static noreturn PRINTF(1) void die(const char *format, ...)
{
    va_list arguments;

    fputs("softhca conform: ", stderr);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_CANNOT_RUN);
}

static int parse_number(const char *option, const char *text, int low, int high)
{
    char *end;
    long value = strtol(text, &end, 10);

    if (end == text || *end || value < low || value > high)
        die("%s takes a number from %d to %d, not '%s'", option, low, high, text);
    return (int)value;
}

static void parse_address(const char *text, struct sockaddr_storage *address)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *found;

    if (getaddrinfo(text, NULL, &hints, &found))
        die("--address takes an IPv4 or IPv6 address, not '%s'", text);
    memcpy(address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
}

static void parse_options(int argc, char **argv)
{
    enum { JSON = 256, JUNIT };
    static const struct option known[] = {
        {"device", required_argument, NULL, 'd'},
        {"port", required_argument, NULL, 'i'},
        {"gid-index", required_argument, NULL, 'g'},
        {"address", required_argument, NULL, 'a'},
        {"exclude", required_argument, NULL, 'x'},
        {"timeout", required_argument, NULL, 't'},
        {"list", no_argument, NULL, 'l'},
        {"verbose", no_argument, NULL, 'v'},
        {"json", no_argument, NULL, JSON},
        {"junit", required_argument, NULL, JUNIT},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct target *wanted = &options.target;

    for (int option; (option = getopt_long(argc, argv, ":d:i:g:a:x:t:lvh", known, NULL)) != -1;) {
        switch (option) {
        case 'd':
            if (!optarg[0] || strlen(optarg) >= sizeof(wanted->name))
                die("'%s' is not a device name", optarg);
            snprintf(wanted->name, sizeof(wanted->name), "%s", optarg);
            break;
        case 'i':
            wanted->port = parse_number("--port", optarg, 1, UINT8_MAX);
            break;
        case 'g':
            wanted->gid_index = parse_number("--gid-index", optarg, 0, UINT8_MAX);
            break;
        case 'a':
            parse_address(optarg, &wanted->address);
            break;
        case 'x':
            if (options.exclusion_count == MAX_EXCLUSIONS)
                die("--exclude may be given %d times at most", MAX_EXCLUSIONS);
            options.exclusions[options.exclusion_count++] = optarg;
            break;
        case 't':
            options.timeout_seconds = parse_number("--timeout", optarg, 1, 3600);
            break;
        case 'l':
            options.list = true;
            break;
        case 'v':
            options.verbose = true;
            break;
        case JSON:
            options.json = true;
            break;
        case JUNIT:
            options.junit_path = optarg;
            break;
        case 'h':
            fputs(help, stdout);
            exit(0);
        case ':':
            die("%s needs a value", argv[optind - 1]);
        default:
            die("unknown option '%s'; try --help", argv[optind - 1]);
        }
    }
}

static void insist_on_match(const struct entry *entries, size_t count, const char *pattern)
{
    for (size_t i = 0; i < count; i++)
        if (entry_matches(&entries[i], pattern))
            return;
    die("no check matches '%s'; try --list", pattern);
}

static bool is_selected(const struct entry *entry, char *const *patterns)
{
    const char *group = entry->check->group;
    bool heavy = entry->check->flags & HEAVY;

    for (int i = 0; i < options.exclusion_count; i++)
        if (entry_matches(entry, options.exclusions[i]))
            return false;
    if (!*patterns)
        return !heavy;
    for (; *patterns; patterns++)
        if (entry_matches(entry, *patterns) &&
            (!heavy || !strncmp(*patterns, group, strlen(group))))
            return true;
    return false;
}

/* Moves the selected entries to the front, and returns their number. */
static size_t select_entries(struct entry *entries, size_t count, char *const *patterns)
{
    size_t kept = 0;

    for (char *const *pattern = patterns; *pattern; pattern++)
        insist_on_match(entries, count, *pattern);
    for (int i = 0; i < options.exclusion_count; i++)
        insist_on_match(entries, count, options.exclusions[i]);
    for (size_t i = 0; i < count; i++)
        if (is_selected(&entries[i], patterns))
            entries[kept++] = entries[i];
    if (kept == 0)
        die("no check is left to run");
    return kept;
}

static void run_or_die(struct entry *entry)
{
    int error = run_entry(entry, options.timeout_seconds * 1000);

    if (error)
        die("cannot start a process: %s", strerror(-error));
}

static void do_nothing(void)
{
}

/* An empty check opens the device, and so settles what the options left open. */
static void settle_target(void)
{
    static const struct check empty = {.body = do_nothing};
    struct entry probe = {.check = &empty};

    target = mmap(NULL, sizeof(*target), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (target == MAP_FAILED)
        die("out of memory");
    *target = options.target;
    run_or_die(&probe);
    if (probe.verdict != PASSED)
        die("%s", probe.detail);
}

static void run_all(struct entry *entries, struct report *report)
{
    FILE *junit = NULL;

    settle_target();
    if (options.junit_path && !(junit = fopen(options.junit_path, "we")))
        die("cannot write %s: %s", options.junit_path, strerror(errno));
    report->device = target->name;
    report->port = target->port;
    report->gid_index = target->gid_index;
    for (size_t i = 0; i < report->count; i++) {
        run_or_die(&entries[i]);
        if (!options.json)
            report_text_entry(stdout, &entries[i], options.verbose);
    }
    if (junit) {
        report_junit(junit, report);
        if (ferror(junit) || fclose(junit))
            die("cannot write %s: %s", options.junit_path, strerror(errno));
    }
}

int main(int argc, char **argv)
{
    size_t count;

    parse_options(argc, argv);
    struct entry *entries = catalog_entries(&count);
    if (!entries)
        die("out of memory");
    struct report report = {.entries = entries,
                            .count = select_entries(entries, count, argv + optind)};

    if (!options.list)
        run_all(entries, &report);
    int error = 0;
    if (options.json)
        error = report_json(stdout, &report);
    else if (options.list)
        report_text_list(stdout, &report, options.verbose);
    else
        report_text_summary(stdout, &report);
    if (error || fflush(stdout))
        die("cannot write the report: %s", strerror(errno));

    bool failed = report_count(&report, FAILED) > 0;
    free(entries);
    return failed;
}
