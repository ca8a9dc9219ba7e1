/* Options that are settings. An option only sets its variable, so that children inherit it. */
#include "base/numbers.h"
#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool is_help(const char *argument)
{
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

const struct setting *find_option(const char *argument)
{
    if (strncmp(argument, "--", 2) != 0)
        return NULL;

    const char *name = argument + 2;
    size_t length = strcspn(name, "=");

    for (const struct setting *setting = setting_table; setting->option; setting++)
        if (strlen(setting->option) == length && memcmp(setting->option, name, length) == 0)
            return setting;
    return NULL;
}

/* Each --fault adds to those before it. */
static const char *add_fault_rules(const char *rules)
{
    static char *all;
    char *earlier = all;

    check_fault_rules(rules);
    all = earlier ? format_text("%s;%s", earlier, rules) : format_text("%s", rules);
    free(earlier);
    return all;
}

int take_option(const struct setting *setting, char **argv, int at)
{
    const char *equals = strchr(argv[at], '=');
    const char *value = "1";
    struct settings scratch = {0};

    if (setting->argument)
        value = equals ? equals + 1 : argv[++at];
    else if (equals)
        die(EXIT_USAGE, "--%s takes no value", setting->option);
    if (!value)
        die(EXIT_USAGE, "--%s needs a value: %s", setting->option, setting->argument);
    if (strcmp(setting->option, "fault") == 0)
        value = add_fault_rules(value);

    const char *expected = setting->parse(&scratch, value);

    if (expected)
        die(EXIT_USAGE, "--%s is '%.80s': expected %s", setting->option, value, expected);
    set_variable(setting->variable, value);
    return at + 1;
}

void print_option(const struct setting *setting)
{
    char *form = format_text("--%s %s", setting->option, setting->argument ?: "");

    printf("  %-24s %s\n      %s\n", form, setting->variable, setting->help);
    free(form);
}

noreturn void refuse_argument(const char *command, const char *argument)
{
    die(EXIT_USAGE, "%s '%s'; see 'softhca %s --help'",
        argument[0] == '-' ? "unknown option" : "unexpected argument", argument, command);
}

static noreturn void print_help(const char *help)
{
    printf("%s\nEach option overrides the variable beside it.\n\n", help);
    for (const struct setting *setting = setting_table; setting->option; setting++)
        print_option(setting);
    exit(EXIT_SUCCESS);
}

int take_settings(int argc, char **argv, const char *help, int (*take_own)(char **argv, int at))
{
    int at = 1;

    while (at < argc && argv[at][0] == '-') {
        const struct setting *setting = find_option(argv[at]);

        if (strcmp(argv[at], "--") == 0)
            return at + 1;
        if (is_help(argv[at]))
            print_help(help);

        int next = setting ? take_option(setting, argv, at) : take_own ? take_own(argv, at) : at;

        if (next == at)
            refuse_argument(argv[0], argv[at]);
        at = next;
    }
    return at;
}

double read_interval(const char *value)
{
    double seconds;
    const char *rest = value ? parse_decimal(value, &seconds) : NULL;

    if (!rest || *rest || seconds < 0.01 || seconds > 3600)
        die(EXIT_USAGE, "--interval needs a number of seconds from 0.01 to 3600");
    return seconds;
}

void load_settings(struct settings *settings)
{
    if (settings_load(settings) != 0)
        exit(EXIT_USAGE);
}
