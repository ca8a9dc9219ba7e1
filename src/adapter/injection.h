/*
 * The tap: what stands between the engine and the links once faults, capture or strict mode are in
 * use. It takes over the engine's link, so an adapter without one pays nothing for sending. All
 * that passes it is a single packet that carries its own payload.
 */
#pragma once

#include "adapter/adapter.h"
#include "debug/injector.h"

struct tap {
    struct adapter *adapter;
    struct injector line;
    struct hca_link link;
    struct shard_service service;
    uint64_t capture_identity; /* 0 without a capture */
    bool is_emitting;

    int rule_file; /* the fabric's, or -1 */
    off_t rules_read;
    struct hca_send doomed; /* a copy of the request that is to fail */
};

/* tap.c */

/* Starts what the settings and the fabric ask for, which may be nothing. Returns 0 or -errno. */
int tap_init(struct adapter *adapter);
void tap_destroy(struct adapter *adapter);

/* The adapter's tap, started if need be. NULL if memory runs out. */
struct tap *tap_start(struct adapter *adapter);

/* Tells a new peer what this side needs. */
void tap_meet(struct peer *peer);

/* Keeps the way to a peer to single packets, if either side has a tap. */
void tap_limit_way(struct peer *peer);

/* Takes over from host_send_gsi(), which it calls again with `is_emitting` set. */
int tap_send_gsi(struct tap *tap, int member, const struct wire_path *path,
                 const struct wire_packet *packet, const struct iovec *piece);

/* Whether a packet gets in. It has a peer, or is from the network; a path, or is for a QP. */
bool tap_admits(struct tap *tap, const struct peer *peer, const struct wire_path *path,
                const struct wire_packet *packet);

/* faults.c */

/* Takes on the rules of the settings, and those in force in the fabric. Returns 0 or -errno. */
int faults_init(struct adapter *adapter);

/* Takes on the rules that `softhca fault` has added since. */
void faults_catch_up(struct adapter *adapter);

/* Whether a port that is down, or a partition, parts us from a process (0: another host). */
bool faults_cut_off(const struct tap *tap, const struct wire_path *path, pid_t process);
