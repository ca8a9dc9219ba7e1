/* Which commands the card has, and when. */
#include "card/mlx5/ethernet.h"
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"

static const struct fw_service services[] = {
    {FW_ENABLE_HCA, 0, cx5_enable},
    {FW_DISABLE_HCA, 0, cx5_disable},
    {FW_INIT_HCA, 0, cx5_open},
    {FW_TEARDOWN_HCA, 0, cx5_tear_down},
    {FW_QUERY_ISSI, 0, cx5_query_interface},
    {FW_SET_ISSI, 0, cx5_set_interface},
    {FW_QUERY_HCA_CAP, 0, cx5_query_capabilities},
    {FW_SET_HCA_CAP, 0, cx5_set_capabilities},
    {FW_QUERY_ADAPTER, 0, cx5_query_adapter},
    {FW_QUERY_PAGES, 0, cx5_query_pages},
    {FW_MANAGE_PAGES, 0, cx5_manage_pages},
    {FW_SET_DRIVER_VERSION, 0, cx5_note_driver},
    {FW_NOP, 0, cx5_do_nothing},
    {FW_ACCESS_REG, 0, cx5_access_register},

    {FW_ALLOC_UAR, CX5_UAR, cx5_allocate},
    {FW_DEALLOC_UAR, CX5_UAR, cx5_destroy},
    {FW_ALLOC_PD, CX5_PD, cx5_allocate},
    {FW_DEALLOC_PD, CX5_PD, cx5_destroy},
    {FW_ALLOC_XRCD, CX5_XRCD, cx5_allocate},
    {FW_DEALLOC_XRCD, CX5_XRCD, cx5_destroy},
    {FW_ALLOC_TRANSPORT_DOMAIN, CX5_DOMAIN, cx5_allocate},
    {FW_DEALLOC_TRANSPORT_DOMAIN, CX5_DOMAIN, cx5_destroy},

    {FW_CREATE_EQ, 0, cx5_create_eq},
    {FW_QUERY_EQ, CX5_EQ, cx5_query},
    {FW_DESTROY_EQ, CX5_EQ, cx5_destroy},
    {FW_CREATE_CQ, 0, cx5_create_cq},
    {FW_MODIFY_CQ, 0, cx5_modify_cq},
    {FW_QUERY_CQ, CX5_CQ, cx5_query},
    {FW_DESTROY_CQ, CX5_CQ, cx5_destroy},
    {FW_CREATE_MKEY, 0, cx5_create_key},
    {FW_QUERY_MKEY, CX5_KEY, cx5_query},
    {FW_DESTROY_MKEY, CX5_KEY, cx5_destroy},

    {FW_CREATE_QP, 0, cx5_create_qp},
    {FW_RST2INIT_QP, 0, cx5_modify_qp},
    {FW_INIT2INIT_QP, 0, cx5_modify_qp},
    {FW_INIT2RTR_QP, 0, cx5_modify_qp},
    {FW_RTR2RTS_QP, 0, cx5_modify_qp},
    {FW_RTS2RTS_QP, 0, cx5_modify_qp},
    {FW_SQERR2RTS_QP, 0, cx5_modify_qp},
    {FW_2ERR_QP, 0, cx5_modify_qp},
    {FW_2RST_QP, 0, cx5_modify_qp},
    {FW_QUERY_QP, CX5_QP, cx5_query},
    {FW_DESTROY_QP, CX5_QP, cx5_destroy},
    {FW_CREATE_RMP, 0, cx5_create_srq},
    {FW_MODIFY_RMP, 0, cx5_arm_srq},
    {FW_QUERY_RMP, CX5_SRQ, cx5_query},
    {FW_DESTROY_RMP, CX5_SRQ, cx5_destroy},
    {FW_CREATE_XRC_SRQ, 0, cx5_create_srq},
    {FW_ARM_XRC_SRQ, 0, cx5_arm_srq},
    {FW_QUERY_XRC_SRQ, CX5_SRQ, cx5_query},
    {FW_DESTROY_XRC_SRQ, CX5_SRQ, cx5_destroy},
    {FW_ATTACH_TO_MCG, 0, cx5_attach},
    {FW_DETACH_FROM_MCG, 0, cx5_detach},

    {FW_MAD_IFC, 0, cx5_answer_mad},
    {FW_QUERY_VPORT_STATE, 0, cx5_query_port_state},
    {FW_QUERY_NIC_VPORT_CONTEXT, 0, cx5_query_vport},
    {FW_MODIFY_NIC_VPORT_CONTEXT, 0, cx5_modify_vport},
    {FW_QUERY_HCA_VPORT_PKEY, 0, cx5_query_pkeys},
    {FW_SET_ROCE_ADDRESS, 0, cx5_set_address},
    {FW_QUERY_VPORT_COUNTER, 0, cx5_query_traffic},
    {FW_ALLOC_Q_COUNTER, 0, cx5_create_counters},
    {FW_QUERY_Q_COUNTER, 0, cx5_query_counters},
    {FW_DEALLOC_Q_COUNTER, CX5_COUNTERS, cx5_destroy},

    {FW_CREATE_TIS, 0, cx5_create_tis},
    {FW_QUERY_TIS, CX5_TIS, cx5_query},
    {FW_DESTROY_TIS, CX5_TIS, cx5_destroy},
    {FW_CREATE_SQ, 0, cx5_create_sq},
    {FW_MODIFY_SQ, CX5_SQ, cx5_modify_frame_queue},
    {FW_QUERY_SQ, CX5_SQ, cx5_query},
    {FW_DESTROY_SQ, CX5_SQ, cx5_destroy},
    {FW_CREATE_RQ, 0, cx5_create_rq},
    {FW_MODIFY_RQ, CX5_RQ, cx5_modify_frame_queue},
    {FW_QUERY_RQ, CX5_RQ, cx5_query},
    {FW_DESTROY_RQ, CX5_RQ, cx5_destroy},
    {FW_CREATE_RQT, 0, cx5_create_rqt},
    {FW_MODIFY_RQT, 0, cx5_modify_rqt},
    {FW_DESTROY_RQT, CX5_RQT, cx5_destroy},
    {FW_CREATE_TIR, 0, cx5_create_tir},
    {FW_MODIFY_TIR, 0, cx5_modify_tir},
    {FW_QUERY_TIR, CX5_TIR, cx5_query},
    {FW_DESTROY_TIR, CX5_TIR, cx5_destroy},
    {FW_CREATE_FLOW_TABLE, 0, cx5_create_flow_table},
    {FW_MODIFY_FLOW_TABLE, 0, cx5_modify_flow_table},
    {FW_SET_FLOW_TABLE_ROOT, 0, cx5_set_root_table},
    {FW_DESTROY_FLOW_TABLE, 0, cx5_destroy_flow_table},
    {FW_CREATE_FLOW_GROUP, 0, cx5_create_flow_group},
    {FW_DESTROY_FLOW_GROUP, 0, cx5_destroy_flow_group},
    {FW_SET_FLOW_TABLE_ENTRY, 0, cx5_set_flow_entry},
    {FW_DELETE_FLOW_TABLE_ENTRY, 0, cx5_delete_flow_entry},
    {FW_ALLOC_FLOW_COUNTER, 0, cx5_create_flow_counter},
    {FW_QUERY_FLOW_COUNTER, 0, cx5_query_flow_counters},
    {FW_DEALLOC_FLOW_COUNTER, CX5_FLOW_COUNTER, cx5_destroy},
    {0},
};

static enum cx5_phase earliest_phase(enum fw_opcode opcode)
{
    if (opcode == FW_ENABLE_HCA || opcode == FW_NOP)
        return CX5_DISABLED;
    return opcode < FW_CREATE_MKEY || opcode == FW_ACCESS_REG ? CX5_ENABLED : CX5_OPEN;
}

static bool admit(struct fw_command *command)
{
    const struct cx5 *card = command->device;

    return card->phase >= earliest_phase(command->opcode) ||
           fw_refuse(command, FW_BAD_SYSTEM_STATE, "%s must come first",
                     card->phase == CX5_DISABLED ? "ENABLE_HCA" : "INIT_HCA");
}

void cx5_interpret(struct fw_command *command)
{
    fw_interpret(command, services, admit);
}
