/*
 * Stand-ins for the calls that start a program. A child whose environment has lost the library gets
 * it back, with the settings that this process started with, as it would keep a card. An empty
 * LD_PRELOAD is taken as the wish to be without it.
 */
#include "base/preloading.h"
#include "base/settings.h"
#include "base/shell.h"
#include "preload/preload.h"

#include <alloca.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#define PRELOAD "LD_PRELOAD="

/* Copies, since a program may write its title over the originals. */
static char *library;    /* NULL unless it came by LD_PRELOAD */
static char **variables; /* each is NAME=VALUE */
static size_t variable_count;

__attribute__((constructor)) static void remember_environment(void)
{
    size_t length, settings = 0;
    const char *entry = preload_list_find(secure_getenv("LD_PRELOAD") ?: "", &length);

    while (setting_table[settings].option)
        settings++;
    if (!entry || !(variables = calloc(settings + 1, sizeof(char *))))
        return;
    variables[variable_count++] = "ASAN_OPTIONS=" PRELOAD_ASAN_VALUE;
    for (const struct setting *setting = setting_table; setting->option; setting++) {
        const char *value = getenv(setting->variable);

        if (value && asprintf(&variables[variable_count++], "%s=%s", setting->variable, value) < 0)
            return; /* rather no adapter than one in another fabric */
    }
    library = strndup(entry, length);
}

/* A set-user-ID program ignores its caller's settings, but a child that it starts would not. */
__attribute__((constructor)) static void drop_callers_settings(void)
{
    if (!getauxval(AT_SECURE))
        return;
    for (const struct setting *setting = setting_table; setting->option; setting++)
        unsetenv(setting->variable);
}

/* The value of the variable that `pair` sets; or NULL. */
static const char *value_in(char *const *environment, const char *pair)
{
    size_t length = strcspn(pair, "=") + 1;

    for (; environment && *environment; environment++)
        if (strncmp(*environment, pair, length) == 0)
            return *environment + length;
    return NULL;
}

static bool can_be_loaded(void)
{
    int saved_errno = errno;
    bool is_there = *library != '/' || syscall(SYS_faccessat, AT_FDCWD, library, R_OK) == 0;

    errno = saved_errno;
    return is_there;
}

/* After a chroot() or setuid() the loader might only complain of the library. */
static bool has_lost_us(char *const *environment)
{
    const char *list = library ? value_in(environment, PRELOAD) : "";

    return (!list || (*list && !preload_list_find(list, &(size_t){0}))) && can_be_loaded();
}

static size_t pointers_for(char *const *environment)
{
    size_t count = variable_count + 2;

    while (environment && *environment++)
        count++;
    return count;
}

static size_t room_for(char *const *environment)
{
    return pointers_for(environment) * sizeof(char *) + sizeof(PRELOAD ":") + strlen(library) +
           strlen(value_in(environment, PRELOAD) ?: "");
}

/* Ours come first. */
static char *const *mend(char *const *environment, char **mended)
{
    char *preload = (char *)(mended + pointers_for(environment)), **end = mended;

    preload_list_add(stpcpy(preload, PRELOAD), value_in(environment, PRELOAD) ?: "", library);
    *end++ = preload;
    for (size_t i = 0; i < variable_count; i++)
        if (!value_in(environment, variables[i]))
            *end++ = variables[i];
    for (; environment && *environment; environment++)
        if (strncmp(*environment, PRELOAD, strlen(PRELOAD)) != 0)
            *end++ = *environment;
    *end = NULL;
    return mended;
}

/* On the stack: the caller may be a child of vfork(). */
#define KEEP_US_IN(environment)                                                                    \
    if (unlikely(has_lost_us(environment)))                                                        \
    (environment) = mend(environment, alloca(room_for(environment)))

#if !HAS_GLIBC(34)
int execveat(int at, const char *path, char *const argv[], char *const environment[], int flags);
#endif

static int bare_execveat(int at, const char *path, char *const argv[], char *const environment[],
                         int flags)
{
    return syscall(SYS_execveat, at, path, argv, environment, flags);
}

NEXT(execve)
NEXT(execvpe)
NEXT(fexecve)
NEXT_OR(execveat, bare_execveat)
NEXT_AT(posix_spawn, "GLIBC_2.15")
NEXT_AT(posix_spawnp, "GLIBC_2.15")
NEXT(system)
NEXT(popen)

static int replace_with(const char *path, bool searches, char *const argv[],
                        char *const environment[])
{
    KEEP_US_IN(environment);
    return (searches ? next_execvpe() : next_execve())(path, argv, environment);
}

EXPORT int execve(const char *path, char *const argv[], char *const environment[])
{
    return replace_with(path, false, argv, environment);
}

EXPORT int execvpe(const char *file, char *const argv[], char *const environment[])
{
    return replace_with(file, true, argv, environment);
}

EXPORT int execv(const char *path, char *const argv[])
{
    return replace_with(path, false, argv, environ);
}

EXPORT int execvp(const char *file, char *const argv[])
{
    return replace_with(file, true, argv, environ);
}

enum list_form { PLAIN, SEARCHES, ENDS_IN_ENVIRONMENT };

static int replace_by_list(const char *path, enum list_form form, const char *first, va_list rest)
{
    size_t count = 1;
    va_list counted;

    va_copy(counted, rest);
    for (const char *word = first; word; word = va_arg(counted, const char *))
        count++;
    va_end(counted);

    char **argv = alloca(count * sizeof(char *));

    argv[0] = (char *)first;
    for (size_t i = 1; i < count; i++)
        argv[i] = va_arg(rest, char *);
    return replace_with(path, form == SEARCHES, argv,
                        form == ENDS_IN_ENVIRONMENT ? va_arg(rest, char **) : environ);
}

#define BY_LIST(name, form)                                                                        \
    EXPORT int name(const char *path, const char *first, ...)                                      \
    {                                                                                              \
        va_list rest;                                                                              \
                                                                                                   \
        va_start(rest, first);                                                                     \
                                                                                                   \
        int result = replace_by_list(path, form, first, rest);                                     \
                                                                                                   \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }

BY_LIST(execl, PLAIN)
BY_LIST(execlp, SEARCHES)
BY_LIST(execle, ENDS_IN_ENVIRONMENT)

EXPORT int fexecve(int fd, char *const argv[], char *const environment[])
{
    KEEP_US_IN(environment);
    return next_fexecve()(fd, argv, environment);
}

EXPORT int execveat(int at, const char *path, char *const argv[], char *const environment[],
                    int flags)
{
    KEEP_US_IN(environment);
    return next_execveat()(at, path, argv, environment, flags);
}

#define SPAWN(name)                                                                                \
    EXPORT int name(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,     \
                    const posix_spawnattr_t *attributes, char *const argv[],                       \
                    char *const environment[])                                                     \
    {                                                                                              \
        KEEP_US_IN(environment);                                                                   \
        return next_##name()(child, path, actions, attributes, argv, environment);                 \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/*
 * system() and popen() take the process's own environment, which other threads may be reading. So
 * their shell is made to set the variables, and to start another. NULL for lack of memory.
 */
static char *wrap(const char *command)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);

    if (!stream)
        return NULL;
    fputs("export", stream);
    for (char *const *pair = mend(environ, alloca(room_for(environ))); *pair; pair++) {
        if (value_in(environ, *pair) && strncmp(*pair, PRELOAD, strlen(PRELOAD)) != 0)
            break; /* from here on they are the program's */
        fputc(' ', stream);
        shell_quote(stream, *pair);
    }
    fputs("; exec /bin/sh -c -- ", stream);
    shell_quote(stream, command);
    fputs(" sh", stream);
    fclose(stream);
    return text;
}

/* NOLINTBEGIN(cert-env33-c): the program has asked for a shell */

EXPORT int system(const char *command)
{
    if (!command || !has_lost_us(environ))
        return next_system()(command);

    char *wrapped = wrap(command);
    int status = wrapped ? next_system()(wrapped) : -1;

    free(wrapped);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    if (!has_lost_us(environ))
        return next_popen()(command, mode);

    char *wrapped = wrap(command);
    FILE *stream = wrapped ? next_popen()(wrapped, mode) : NULL;

    free(wrapped);
    return stream;
}

/* NOLINTEND(cert-env33-c) */

/* After `softhca enable` no variable says this. It runs before a sanitizer is ready. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
EXPORT __attribute__((no_sanitize("address", "thread"))) const char *__asan_default_options(void)
{
    return PRELOAD_ASAN_VALUE;
}
