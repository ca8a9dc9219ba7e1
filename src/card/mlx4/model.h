/* The cards that this folder can be. They share every format, and differ in what they claim. */
#pragma once

#include "base/util.h"

struct model {
    const char *name;  /* for --model */
    const char *title; /* as its maker writes it */
    uint16_t device_id;
    uint16_t firmware[3];   /* major, minor and subminor */
    uint8_t express_speed;  /* as in PCI Express's link status register */
    uint8_t ethernet_speed; /* as in QUERY_PORT */
    bool steers_by_group;   /* "B0": MCG entries can name unicast MACs */
    bool has_roce_v2;
};

/* The first is the default. Ends with an entry whose name is NULL. */
extern const struct model models[];
