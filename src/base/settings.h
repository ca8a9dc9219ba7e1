/*
 * What the user asked for. Each setting is an option of `softhca run` and a SOFTHCA_* variable;
 * the command and the library read them through this one table.
 */
#pragma once

#include "base/lines.h"
#include "base/log.h"

#include <limits.h>
#include <net/if.h>

#define MAX_DEVICES    16
#define MAX_FAULT_TEXT 2048
#define NODE_NAME_SIZE 64

/* Written by `softhca enable`. Each line is VARIABLE=VALUE. */
#define SETTINGS_FILE   "/etc/softhca.conf"
#define SETTINGS_QUOTES "\"'"

enum link_choice { LINK_AUTO, LINK_RING, LINK_UDP };

enum link_layer { LAYER_ROCE, LAYER_INFINIBAND };

/* Without a choice, a process goes along with those that are running. */
enum manager_choice { MANAGER_ANY, MANAGER_INTERNAL, MANAGER_EXTERNAL };

enum annotation { ANNOTATE_NONE, ANNOTATE_GITHUB, ANNOTATE_COMPILER };

enum profile_choice { PROFILE_NONE, PROFILE_CONNECTX_3, PROFILE_CONNECTX_5, PROFILE_E810 };

/* A device is called one of these, and its index. */
#define DEVICE_PREFIX      "softhca"
#define MLX5_DEVICE_PREFIX "mlx5_"

struct settings {
    char fabric[PATH_MAX];
    char node[NODE_NAME_SIZE]; /* in lower case; empty for the network namespace's own */
    enum link_layer link_layer;
    enum manager_choice manager;
    unsigned devices;
    char net[IF_NAMESIZE]; /* empty without --net */
    char tap[IF_NAMESIZE]; /* empty without --tap */
    enum link_choice link;
    bool zero_copy;
    enum log_level log;
    char faults[MAX_FAULT_TEXT]; /* unchecked: see debug/fault_rules.h */
    uint64_t seed;
    double time_scale; /* 0 if it is not set */
    char pcap[PATH_MAX];
    bool strict;
    uint8_t strict_exit; /* 0 leaves the exit status alone */
    char findings[PATH_MAX], suppressions[PATH_MAX], replay[PATH_MAX];
    enum annotation annotation;
    enum profile_choice profile;
    bool mlx5;
    bool limits_memlock;
    uint64_t memlock; /* bytes */
};

struct setting {
    const char *option;   /* without the dashes */
    const char *variable; /* in the environment */
    const char *argument; /* its name in the help text; NULL for a switch, whose value is "1" */
    const char *help;
    /* Returns NULL, or what the value should have been. */
    const char *(*parse)(struct settings *settings, const char *value);
};

/* Ends with an entry whose option is NULL. */
extern const struct setting setting_table[];

/* Copies a node's name in lower case. Returns NULL, or what the name should have been. */
const char *parse_node_name(char name[NODE_NAME_SIZE], const char *text);

extern const struct line_format settings_format;

/*
 * Reads SETTINGS_FILE over the defaults, and the environment over that, except in a set-user-ID
 * program. Logs one line and returns -EINVAL on a bad value.
 */
int settings_load(struct settings *settings);

/* This process's settings, read once. NULL, after one line on standard error, if one is bad. */
const struct settings *process_settings(void);
