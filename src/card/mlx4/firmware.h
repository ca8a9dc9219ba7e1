/* Bringing the card up and down, and what it says about itself. */
#pragma once

#include "card/mlx4/command.h"

/* INIT_HCA's mailbox, which says where the context tables are and how big. */
#define PROFILE_SIZE 512

/* What QUERY_DEV_CAP promises. Counts are powers of two. */
enum {
    LOG_MAX_QPS = 20,
    LOG_MAX_CQS = 18,
    LOG_MAX_SRQS = 18,
    LOG_MAX_EQS = 9,
    LOG_MAX_MPTS = 20,
    LOG_MAX_MTTS = 30,
    LOG_MAX_GROUPS = 16,
    LOG_MAX_PDS = 15,
    LOG_RESERVED_QPS = 6,
    LOG_MAX_RSS_QPS = 7,
    LOG_RESERVED_OTHERS = 2, /* CQs, SRQs, EQs and MTTs */
    LOG_RESERVED_MPTS = 8,
    LOG_MAX_WQES = 14,
    LOG_MAX_EQES_OR_CQES = 22,
    LOG_MAX_LARGE_SEND = 17,
    LOG_MAX_ICM_SIZE = 36,
    MAX_SEND_WQE_SIZE = 1008,
    MAX_RECEIVE_WQE_SIZE = 512,
};

enum phase { PHASE_RESET, PHASE_RUNNING, PHASE_ICM_SIZED, PHASE_ICM_READY, PHASE_OPEN };

struct firmware {
    enum phase phase;
    uint64_t area_pages; /* given by MAP_FA */
    uint8_t profile[PROFILE_SIZE];
    uint32_t uar_count, responder_depth; /* the limits that it sets */
    bool has_windows;
    char description[64]; /* of the node; it need not end in a zero */
};

command_handler firmware_query, firmware_map_area, firmware_run, firmware_unmap_area;
command_handler firmware_open, firmware_query_profile, firmware_close, firmware_do_nothing;

/* In identity.c. */
command_handler firmware_query_capabilities, firmware_query_adapter, firmware_answer_mad;
command_handler firmware_set_node, firmware_answer_ethernet_mad, firmware_configure,
    firmware_configure_device;
