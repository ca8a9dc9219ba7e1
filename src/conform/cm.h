/* Connections through librdmacm, always to an address of this host. B listens and A connects. */
#pragma once

#include "conform/work.h"

#include <netinet/in.h>

union ip {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_storage storage;
};

/* A copy of an event that has been acknowledged. */
struct cm_event {
    struct rdma_cm_event event;
    uint8_t data[256];
};

struct link {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *listener; /* in B */
    struct rdma_cm_id *id;
    struct end *end;
    union ip address; /* the listener's, with its port */
    enum rdma_port_space space;
};

/* The device's own address, with port 0. Skips the check if that is not known. */
union ip own_ip(void);
union ip parse_ip(const char *text);
const char *ip_text(const struct sockaddr *address);
/* In network byte order. */
void set_port(union ip *address, in_port_t port);
/* A group of local scope that no other run is using. All processes call this together. */
union ip multicast_group(int which);

/* Skips the check if there is no connection manager. */
struct rdma_event_channel *make_cm_channel(void);
struct rdma_cm_id *make_id(struct rdma_event_channel *channel, enum rdma_port_space space);
struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, enum rdma_port_space space,
                            union ip address);
/* Resolves the address and the route, and returns `id`. */
struct rdma_cm_id *resolve(struct rdma_cm_id *id, union ip address);

/* These pass over RDMA_CM_EVENT_TIMEWAIT_EXIT, which may come at any time. */
bool next_cm_event(struct rdma_event_channel *channel, struct cm_event *copy, int timeout_ms);
struct cm_event expect_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type,
                                int status);
void expect_no_cm_event(struct rdma_event_channel *channel);
/* The event's private data is `length` bytes from `seed`, and then zeroes. */
void expect_private_data(const struct cm_event *copy, size_t length, uint32_t seed);

/* Connection parameters with `length` bytes of private data. They last until the next call. */
struct rdma_conn_param *parameters(size_t length, uint32_t seed);

/* All processes call these two together. */
struct link *link_listen(enum rdma_port_space space, union ip address, int backlog);
/* Connects, accepts, and tells each end of the other's buffer. */
struct link *link_establish(struct link *link);
#define ESTABLISHED() link_establish(link_listen(RDMA_PS_TCP, own_ip(), 8))

/* The steps of link_establish. */
void link_prepare(struct link *link);
struct cm_event link_take_request(struct link *link);
/* Releases the end and the id. */
void link_release(struct link *link);
