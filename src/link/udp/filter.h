/*
 * The program (classic BPF) with which the kernel picks one of the sockets on port 4791.
 *
 * It draws a *key* from each packet and looks it up. The key is the block of the destination QP.
 * For QP1 it is the service that a request asks for, or else the block in the top bits of the
 * receiver's communication id.
 */
#pragma once

#include "base/util.h"

#include <linux/filter.h>

/* The kernel's smallest default for a socket's options, 20 KiB, holds a program with this many. */
#define UDP_FILTER_MAX_KEYS 700

/* A probe names the socket that should get it. Its opcode is one of those left to vendors. */
#define UDP_PROBE_OPCODE       0xff
#define UDP_PROBE_INDEX_OFFSET 8

struct udp_filter {
    unsigned length, keys;
    struct sock_filter code[2 * UDP_FILTER_MAX_KEYS + 32];
};

/* The key of a service has its port space and port. The key of a block is just its number. */
static inline uint32_t udp_service_key(uint64_t service_id)
{
    return 1U << 30 | (service_id & ((1U << 30) - 1));
}

void udp_filter_begin(struct udp_filter *filter);

/* Keys that do not fit are left out. */
void udp_filter_add(struct udp_filter *filter, uint32_t key, uint32_t socket_index);
void udp_filter_end(struct udp_filter *filter, unsigned socket_count);
