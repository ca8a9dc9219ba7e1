/* The commands that can be named. A face carries out some of them. */
#pragma once

/* X(name, opcode, the least size of its input) */
#define FW_COMMANDS(X)                                                                             \
    X(QUERY_HCA_CAP, 0x100, 16)                                                                    \
    X(QUERY_ADAPTER, 0x101, 16)                                                                    \
    X(INIT_HCA, 0x102, 16)                                                                         \
    X(TEARDOWN_HCA, 0x103, 16)                                                                     \
    X(ENABLE_HCA, 0x104, 16)                                                                       \
    X(DISABLE_HCA, 0x105, 16)                                                                      \
    X(QUERY_PAGES, 0x107, 16)                                                                      \
    X(MANAGE_PAGES, 0x108, 16)                                                                     \
    X(SET_HCA_CAP, 0x109, 272)                                                                     \
    X(QUERY_ISSI, 0x10a, 16)                                                                       \
    X(SET_ISSI, 0x10b, 16)                                                                         \
    X(SET_DRIVER_VERSION, 0x10d, 80)                                                               \
    X(CREATE_MKEY, 0x200, 272)                                                                     \
    X(QUERY_MKEY, 0x201, 16)                                                                       \
    X(DESTROY_MKEY, 0x202, 16)                                                                     \
    X(QUERY_SPECIAL_CONTEXTS, 0x203, 16)                                                           \
    X(PAGE_FAULT_RESUME, 0x204, 16)                                                                \
    X(ALLOC_MEMIC, 0x205, 16)                                                                      \
    X(CREATE_EQ, 0x301, 272)                                                                       \
    X(DESTROY_EQ, 0x302, 16)                                                                       \
    X(QUERY_EQ, 0x303, 16)                                                                         \
    X(CREATE_CQ, 0x400, 272)                                                                       \
    X(DESTROY_CQ, 0x401, 16)                                                                       \
    X(QUERY_CQ, 0x402, 16)                                                                         \
    X(MODIFY_CQ, 0x403, 272)                                                                       \
    X(CREATE_QP, 0x500, 272)                                                                       \
    X(DESTROY_QP, 0x501, 16)                                                                       \
    X(RST2INIT_QP, 0x502, 256)                                                                     \
    X(INIT2RTR_QP, 0x503, 256)                                                                     \
    X(RTR2RTS_QP, 0x504, 256)                                                                      \
    X(RTS2RTS_QP, 0x505, 256)                                                                      \
    X(SQERR2RTS_QP, 0x506, 256)                                                                    \
    X(2ERR_QP, 0x507, 16)                                                                          \
    X(2RST_QP, 0x50a, 16)                                                                          \
    X(QUERY_QP, 0x50b, 16)                                                                         \
    X(MAD_IFC, 0x50d, 272)                                                                         \
    X(INIT2INIT_QP, 0x50e, 256)                                                                    \
    X(CREATE_PSV, 0x600, 16)                                                                       \
    X(CREATE_SRQ, 0x700, 16)                                                                       \
    X(CREATE_XRC_SRQ, 0x705, 272)                                                                  \
    X(DESTROY_XRC_SRQ, 0x706, 16)                                                                  \
    X(QUERY_XRC_SRQ, 0x707, 16)                                                                    \
    X(ARM_XRC_SRQ, 0x708, 16)                                                                      \
    X(CREATE_DCT, 0x710, 80)                                                                       \
    X(DESTROY_DCT, 0x711, 16)                                                                      \
    X(DRAIN_DCT, 0x712, 16)                                                                        \
    X(QUERY_DCT, 0x713, 16)                                                                        \
    X(CREATE_XRQ, 0x717, 16)                                                                       \
    X(QUERY_VPORT_STATE, 0x750, 16)                                                                \
    X(QUERY_NIC_VPORT_CONTEXT, 0x754, 16)                                                          \
    X(MODIFY_NIC_VPORT_CONTEXT, 0x755, 512)                                                        \
    X(QUERY_ROCE_ADDRESS, 0x760, 16)                                                               \
    X(SET_ROCE_ADDRESS, 0x761, 48)                                                                 \
    X(QUERY_HCA_VPORT_CONTEXT, 0x762, 16)                                                          \
    X(QUERY_HCA_VPORT_PKEY, 0x765, 16)                                                             \
    X(QUERY_VNIC_ENV, 0x76f, 16)                                                                   \
    X(QUERY_VPORT_COUNTER, 0x770, 32)                                                              \
    X(ALLOC_Q_COUNTER, 0x771, 16)                                                                  \
    X(DEALLOC_Q_COUNTER, 0x772, 16)                                                                \
    X(QUERY_Q_COUNTER, 0x773, 32)                                                                  \
    X(SET_PP_RATE_LIMIT, 0x780, 16)                                                                \
    X(ALLOC_PD, 0x800, 16)                                                                         \
    X(DEALLOC_PD, 0x801, 16)                                                                       \
    X(ALLOC_UAR, 0x802, 16)                                                                        \
    X(DEALLOC_UAR, 0x803, 16)                                                                      \
    X(ACCESS_REG, 0x805, 16)                                                                       \
    X(ATTACH_TO_MCG, 0x806, 32)                                                                    \
    X(DETACH_FROM_MCG, 0x807, 32)                                                                  \
    X(NOP, 0x80d, 16)                                                                              \
    X(ALLOC_XRCD, 0x80e, 16)                                                                       \
    X(DEALLOC_XRCD, 0x80f, 16)                                                                     \
    X(ALLOC_TRANSPORT_DOMAIN, 0x816, 16)                                                           \
    X(DEALLOC_TRANSPORT_DOMAIN, 0x817, 16)                                                         \
    X(QUERY_CONG_STATISTICS, 0x826, 16)                                                            \
    X(QUERY_LAG, 0x842, 16)                                                                        \
    X(CREATE_TIR, 0x900, 272)                                                                      \
    X(MODIFY_TIR, 0x901, 272)                                                                      \
    X(DESTROY_TIR, 0x902, 16)                                                                      \
    X(QUERY_TIR, 0x903, 16)                                                                        \
    X(CREATE_SQ, 0x904, 272)                                                                       \
    X(MODIFY_SQ, 0x905, 272)                                                                       \
    X(DESTROY_SQ, 0x906, 16)                                                                       \
    X(QUERY_SQ, 0x907, 16)                                                                         \
    X(CREATE_RQ, 0x908, 272)                                                                       \
    X(MODIFY_RQ, 0x909, 272)                                                                       \
    X(DESTROY_RQ, 0x90a, 16)                                                                       \
    X(QUERY_RQ, 0x90b, 16)                                                                         \
    X(CREATE_RMP, 0x90c, 272)                                                                      \
    X(MODIFY_RMP, 0x90d, 272)                                                                      \
    X(DESTROY_RMP, 0x90e, 16)                                                                      \
    X(QUERY_RMP, 0x90f, 16)                                                                        \
    X(CREATE_TIS, 0x912, 192)                                                                      \
    X(MODIFY_TIS, 0x913, 192)                                                                      \
    X(DESTROY_TIS, 0x914, 16)                                                                      \
    X(QUERY_TIS, 0x915, 16)                                                                        \
    X(CREATE_RQT, 0x916, 272)                                                                      \
    X(MODIFY_RQT, 0x917, 272)                                                                      \
    X(DESTROY_RQT, 0x918, 16)                                                                      \
    X(SET_FLOW_TABLE_ROOT, 0x92f, 64)                                                              \
    X(CREATE_FLOW_TABLE, 0x930, 64)                                                                \
    X(DESTROY_FLOW_TABLE, 0x931, 64)                                                               \
    X(CREATE_FLOW_GROUP, 0x933, 1024)                                                              \
    X(DESTROY_FLOW_GROUP, 0x934, 64)                                                               \
    X(SET_FLOW_TABLE_ENTRY, 0x936, 832)                                                            \
    X(DELETE_FLOW_TABLE_ENTRY, 0x938, 64)                                                          \
    X(ALLOC_FLOW_COUNTER, 0x939, 16)                                                               \
    X(DEALLOC_FLOW_COUNTER, 0x93a, 16)                                                             \
    X(QUERY_FLOW_COUNTER, 0x93b, 32)                                                               \
    X(MODIFY_FLOW_TABLE, 0x93c, 64)                                                                \
    X(CREATE_GENERAL_OBJECT, 0xa00, 16)                                                            \
    X(CREATE_UCTX, 0xa04, 16)                                                                      \
    X(CREATE_UMEM, 0xa08, 16)

enum fw_opcode {
#define X(name, opcode, size) FW_##name = (opcode),
    FW_COMMANDS(X)
#undef X
};
