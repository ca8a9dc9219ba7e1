/*
 * What stands between the engines and their links once faults, capture or strict mode are in
 * use. It takes over the engine's link, so a shard without it pays nothing for sending. All that
 * passes it is a single packet that carries its own payload.
 */
#pragma once

#include "adapter/route.h"
#include "debug/injector.h"

struct injection {
    struct shard *shard;
    struct injector injector;
    struct hca_link link;
    struct shard_service service;
    int capture; /* or -1 */

    int rule_file; /* the fabric's, or -1 */
    off_t rules_read;
    struct hca_send failing_send; /* a copy of the request that is to fail */
};

/* injection.c */

/* Starts what the settings and the fabric ask for, which may be nothing. Returns 0 or -errno. */
int injection_init(struct shard *shard);
void injection_destroy(struct shard *shard);

/* The first shard's, started if need be. It serves all, and unites them. NULL without memory. */
struct injection *injection_start(struct shard *shard);

/* Whether a packet gets in. Without a path, it is in a flow. */
bool injection_admits(struct injection *injection, const struct link_peer *peer,
                      const struct wire_path *path, const struct wire_packet *packet);

/* A card captures whole frames, RoCE or not, where a process captures packets. */
void injection_capture_frame(struct shard *shard, const uint8_t *frame, size_t size);

/* faults.c */

/* Takes on the rules of the settings, and those in force in the fabric. Returns 0 or -errno. */
int faults_init(struct shard *shard);

/* Takes on the rules that `softhca fault` has added since. */
void faults_catch_up(struct shard *shard);

/* Whether a disabled port, or a partition, parts us from a peer. NULL is another host. */
bool faults_cut_off(const struct injection *injection, const struct wire_path *path,
                    const struct link_peer *peer);

/* Whether a partition parts our node from another, for what is executed in place of a packet. */
bool faults_cut_off_node(const struct shard *shard, unsigned node);
