/* A port's counters under the names that Linux gives them, in sysfs and over netlink. */
#pragma once

#include "base/counters.h"

/* Each is one of our counters, less another, in some unit. */
struct linux_counter {
    const char *directory, *name;
    int offset, less;
    unsigned unit;
};

/* Ends with an entry whose name is NULL. */
extern const struct linux_counter linux_counters[];

uint64_t linux_counter_value(const struct linux_counter *counter,
                             const struct port_counters *counters);
