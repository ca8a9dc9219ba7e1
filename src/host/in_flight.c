#include "host/in_flight.h"

#include "host/tap.h"

void in_flight_settle(struct host_qp *qp, enum hca_qp_state to)
{
    struct adapter *adapter = adapter_of_qp(qp);

    /* What has arrived counts as before the change: an ACK completes, an old request is dropped. */
    if (adapter->net && (to == HCA_RTR || (to == HCA_ERR && qp->net_peer)))
        net_catch_up(adapter);
    if (to != HCA_RESET && to != HCA_ERR)
        return;
    if (adapter->tap) {
        hca_send_acks(&adapter->host.hca);
        fault_line_end_qp(&adapter->tap->line, qp->hca.shared->qpn);
    }
    if (qp->net_peer)
        net_withdraw(qp);
}
