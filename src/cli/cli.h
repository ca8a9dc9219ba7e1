/*
 * This folder is the softhca command. main.c has the table of subcommands. Each gets its own name
 * as argv[0], and returns an exit status.
 *
 *   run, env                 set LD_PRELOAD and the SOFTHCA_* variables for a program
 *   enable, disable          do the same for a whole machine, by files in /etc
 *   doctor                   says what a machine allows, and whether a program can be served
 *   sysfs                    keeps a copy of /sys for programs that bypass libc
 *   ps, top, counters, fault read or write the files of a running fabric
 *   explore                  runs a program many times, under different schedules
 *   pci                      serves a card to a virtual machine
 *   bench, conform           start programs of their own, which link to the stock libibverbs
 *
 * Invariants:
 *   - An option that is a setting only sets its variable (base/settings.h). So the library needs
 *     nothing from the command, and children inherit every setting.
 *   - Looking at a process needs no help from it, and takes none of its locks. So it works on one
 *     that is hung or stopped, but what it reads may be changing.
 *
 * Unlike the library, the command owns its process: on an error it prints one line and exits.
 */
#pragma once

#include "base/settings.h"
#include "node/grafts.h"

#include <stdnoreturn.h>

/* The last two are a shell's, for a command that cannot be started. */
enum { EXIT_USAGE = 2, EXIT_CANNOT_EXECUTE = 126, EXIT_NOT_FOUND = 127 };

int run_main(int argc, char **argv);
int env_main(int argc, char **argv);
int enable_main(int argc, char **argv);
int disable_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int sysfs_main(int argc, char **argv);
int counters_main(int argc, char **argv);
int ps_main(int argc, char **argv);
int top_main(int argc, char **argv);
int fault_main(int argc, char **argv);
int explore_main(int argc, char **argv);
int conform_main(int argc, char **argv);
int pci_main(int argc, char **argv);
int bench_main(int argc, char **argv);

/* Writes one line on standard error, and exits. */
noreturn void die(int status, const char *format, ...) PRINTF_LIKE(2, 3);

/* Like asprintf, but exits when memory runs out. The caller frees the text. */
char *format_text(const char *format, ...) PRINTF_LIKE(1, 2);

/* Becomes the program, searching PATH if `file` has no slash, or exits as a shell would. */
noreturn void execute(const char *file, char **argv);

/*
 * The real path of one of our own files: beside this program, as in a build directory, or in
 * `installed_in`, which is relative to it. Exits if it is in neither. The caller frees the path.
 */
char *find_own_file(const char *name, const char *installed_in);

/* Whether this is -h or --help. */
bool is_help(const char *argument);

/* The setting that "--NAME" or "--NAME=VALUE" stands for, or NULL. */
const struct setting *find_option(const char *argument);

/*
 * Puts the value of the option at argv[at] in the setting's variable, and returns the index of the
 * next argument. Exits if the value is missing or bad.
 */
int take_option(const struct setting *setting, char **argv, int at);

/*
 * Takes all settings, and returns the index of the first argument that is no option. `take_own` may
 * be NULL. It returns the index after a command's own option, or `at` if that is none.
 */
int take_settings(int argc, char **argv, const char *help, int (*take_own)(char **argv, int at));

/* The value of --interval, which may be NULL, in seconds. Exits if it is bad. */
double read_interval(const char *value);

void print_option(const struct setting *setting);
noreturn void refuse_argument(const char *command, const char *argument);

/* The settings in the environment. Exits if one is bad. */
void load_settings(struct settings *settings);

/* Exits if a rule is bad, and says where and why. */
void check_fault_rules(const char *text);

/* Starts a capture's file, and makes its variable an absolute path. Exits on failure. */
void prepare_capture(const char *path);

/* Checks the files of --findings, --suppress and --replay, and makes their paths absolute. */
void prepare_findings(const struct settings *settings);

void set_variable(const char *name, const char *value);

/* Checks the settings, and makes the adapter present in whatever is executed next. */
void prepare_environment(void);

/* Adds our library to LD_PRELOAD, and lets programs built with AddressSanitizer accept it. */
void preload_library(void);

/* Our library, and the one that `softhca enable` has named or else NULL. The caller frees them. */
char *find_library(void);
char *find_enabled_library(void);

/* Whether a path exists without the library. */
bool kernel_has(const char *path);

/* The name of an RDMA device of the kernel's, which the caller frees; or NULL. */
char *find_real_device(void);

#define SHELL_SEES_DEVICE "test -d /sys/" PCI_ROOT

/* Runs a script with this LD_PRELOAD. */
bool shell_succeeds(const char *preload, const char *script);

/* Exits unless a shell with this LD_PRELOAD sees a device. */
void try_library(const char *preload);
