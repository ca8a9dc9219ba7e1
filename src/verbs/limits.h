/* What the verbs face advertises and enforces. None is below a ConnectX-3's. */
#pragma once

#include "base/clock.h"
#include "hca/work.h"
#include "node/identity.h"

#define LIMIT_QPS           131072
#define LIMIT_WRS           16384 /* in a send queue, a receive queue or an SRQ */
#define LIMIT_SGES          HCA_MAX_SGES
#define LIMIT_INLINE        1024
#define LIMIT_CQS           65536
#define LIMIT_CQES          4194303
#define LIMIT_SRQS          65536
#define LIMIT_MRS           524288
#define LIMIT_MWS           524288
#define LIMIT_PDS           1048576
#define LIMIT_AHS           16777216
#define LIMIT_COMP_VECTORS  16
#define LIMIT_DEVICE_MEMORY 262144 /* bytes for each device */
#define LIMIT_TAGS          1024   /* in an SRQ */
#define LIMIT_TABLES        65536  /* of work queues, for receive hashing */
#define LIMIT_TABLE_SIZE    2048
#define LIMIT_TSO_HEADER    512
#define LIMIT_RATE          (IDENTITY_GBPS * 1000000) /* kb/s */
#define LIMIT_MR_SIZE       (1ULL << 56)
#define DEVICE_CLOCK_KHZ    1000000 /* completion timestamps are clock_now() */
