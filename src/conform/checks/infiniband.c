/* What only the InfiniBand link layer has: LIDs, service levels, partitions and path records. */
#include "conform/cm.h"

#include <infiniband/ib.h>

#define GROUP "infiniband"
#define HFI1  LINUX("hw/hfi1/ud.c")

enum { FIRST_MLID = 0xc000, FULL_MEMBER = 0x8000, DEFAULT_PARTITION = 0x7fff };

static void need_infiniband(void)
{
    need(dev.port.link_layer == IBV_LINK_LAYER_INFINIBAND, "InfiniBand port");
}

/* An end in RESET, whose address is a LID alone. */
static struct end *open_local(void)
{
    need_infiniband();

    struct end *end = OPEN();

    end->attr.ah_attr = (struct ibv_ah_attr){.dlid = dev.port.lid, .port_num = target->port};
    return end;
}

/* Returns B's completion. On UD the 40 bytes before the payload follow the end's buffer. */
static struct ibv_wc pass_message(struct end *end)
{
    struct ibv_wc wc = {0};

    ON (B)
        post_recv(end, 1, 0, 100);
    ON (A) {
        fill(end->buffer, 100, 1);
        perform_op(end, SEND, 0, 100);
    }
    ON (B) {
        wc = expect_received(end, 1, 100);
        expect_bytes(end->buffer, 100, 1);
    }
    return wc;
}

/* A's SEND does not reach B, and if it is reliable its retries run out. */
static void expect_loss(struct end *end)
{
    bool is_reliable = self.transport == RC;

    ON (B)
        post_recv(end, 1, 0, 8);
    ON (A) {
        post_op(end, SEND, 2, 0, 8);
        expect_completion(end->send_cq, 2, is_reliable ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
    }
    ON (B)
        expect_silence(end);
}

static struct end *connect_impatiently(struct end *end)
{
    end->attr.timeout = 10;
    end->attr.retry_cnt = 1;
    return end_connect(end);
}

static uint16_t pkey_at(int index)
{
    __be16 pkey;

    MUST_SYS(ibv_query_pkey(dev.context, target->port, index, &pkey));
    return be16toh(pkey);
}

CHECK(port_has_addresses, SOLO,
      "An active port has a unicast LID that is aligned to its LMC, and a manager. Its first GID "
      "is of type IB.",
      MAN("ibv_query_port") "; " MAN("ibv_query_gid_ex"))
{
    struct ibv_gid_entry entry;

    need_infiniband();
    EXPECT(dev.port.lid > 0 && dev.port.lid < FIRST_MLID);
    EXPECT_EQ(dev.port.lid & ((1 << dev.port.lmc) - 1), 0);
    EXPECT(dev.port.sm_lid > 0 && dev.port.sm_lid < FIRST_MLID);
    MUST(ibv_query_gid_ex(dev.context, target->port, 0, &entry, 0));
    EXPECT_EQ(entry.gid_type, IBV_GID_TYPE_IB);
    EXPECT_NE(entry.gid.global.interface_id, 0);
}

CHECK(default_partition, SOLO,
      "The P_Key table has the default partition, and a QP cannot name an entry past its end.",
      MAN("ibv_query_pkey") "; " LINUX("core/security.c"))
{
    struct end *end = open_local();
    int index = 0;

    while (index < dev.port.pkey_tbl_len && (pkey_at(index) & ~FULL_MEMBER) != DEFAULT_PARTITION)
        index++;
    EXPECT_LE(index, dev.port.pkey_tbl_len - 1);
    EXPECT_EQ(ibv_get_pkey_index(dev.context, target->port, htobe16(pkey_at(index))), index);
    end->attr.pkey_index = dev.port.pkey_tbl_len;
    EXPECT_ERRNO(try_modify(end, IBV_QPS_INIT, required_mask(IBV_QPT_RC, IBV_QPS_INIT)), EINVAL);
}

CHECK(lid_is_enough, PAIR | RC | UC | UD | XRC,
      "Within a subnet an address needs no GRH, and the completion does not claim one.",
      MAN("ibv_create_ah") "; " MAN("ibv_poll_cq"))
{
    struct ibv_wc wc = pass_message(end_connect(open_local()));

    ON (B)
        EXPECT_EQ(wc.wc_flags & IBV_WC_GRH, 0);
}

CHECK(address_is_reported, SOLO | RC | UC, "A query gives back the DLID and the service level.",
      MAN("ibv_query_qp"))
{
    struct end *end = open_local();

    end->attr.ah_attr.sl = 3;

    struct ibv_ah_attr seen = query_qp(end_connect(end)->qp).ah_attr;

    EXPECT_EQ(seen.dlid, dev.port.lid);
    EXPECT_EQ(seen.sl, 3);
    EXPECT_EQ(seen.is_global, 0);
}

CHECK(completion_names_the_source, PAIR | UD,
      "A datagram's completion has the sender's LID and service level, and both ends' path bits.",
      MAN("ibv_poll_cq") "; " HFI1)
{
    struct end *end = open_local();
    int mask = (1 << dev.port.lmc) - 1;

    ON (A)
        note("LMC %d", dev.port.lmc);
    end->attr.ah_attr.sl = 5;
    end->attr.ah_attr.dlid |= 1 & mask;
    end->attr.ah_attr.src_path_bits = 2 & mask;

    struct ibv_wc wc = pass_message(end_connect(end));

    ON (B) {
        EXPECT_EQ(wc.slid, dev.port.lid | (2 & mask));
        EXPECT_EQ(wc.sl, 5);
        EXPECT_EQ(wc.dlid_path_bits & mask, 1 & mask);
    }
}

CHECK(reply_without_grh, PAIR | UD,
      "An AH made from a completion without a GRH reaches the sender.",
      MAN("ibv_create_ah_from_wc"))
{
    struct end *end = end_connect(open_local());

    expect_reply_reaches_sender(end, pass_message(end));
}

CHECK(wrong_lid, PAIR | RC | UC | UD, "A packet for a LID that no port has is lost.",
      MAN("ibv_modify_qp"))
{
    struct end *end = open_local();

    ON (A)
        end->attr.ah_attr.dlid = FIRST_MLID - 1;
    expect_loss(connect_impatiently(end));
}

CHECK(wrong_gid, PAIR | RC | UD,
      "A packet with a GRH is dropped if its DGID is not the port's, although its DLID is.",
      LINUX("hw/hfi1/ruc.c, hfi1_ruc_check_hdr"))
{
    struct end *end = open_local();

    end->attr.ah_attr = own_path(target->gid_index);
    ON (A)
        end->attr.ah_attr.grh.dgid.raw[9] ^= 0x55;
    expect_loss(connect_impatiently(end));
}

static uint32_t bad_pkeys(void)
{
    struct ibv_port_attr port;

    MUST(ibv_query_port(dev.context, target->port, &port));
    return port.bad_pkey_cntr;
}

CHECK(partitions_are_apart, PAIR | RC | UC | UD,
      "A QP drops a packet of another partition, and the port counts it.", HFI1)
{
    struct end *end = open_local();
    int other = 1;

    while (other < dev.port.pkey_tbl_len && !(pkey_at(other) & ~FULL_MEMBER))
        other++;
    need(other < dev.port.pkey_tbl_len, "second partition");

    uint32_t before = bad_pkeys();

    ON (B)
        end->attr.pkey_index = other;
    expect_loss(connect_impatiently(end));
    if (device_has(IBV_DEVICE_BAD_PKEY_CNTR) && before < UINT16_MAX)
        WAIT_UNTIL (bad_pkeys() > before)
            ;
}

CHECK(limited_members, PAIR | RC | UD, "Two limited members of a partition cannot talk.", HFI1)
{
    struct end *end = open_local();
    int index = 0;

    while (index < dev.port.pkey_tbl_len && (!pkey_at(index) || pkey_at(index) >= FULL_MEMBER))
        index++;
    need(index < dev.port.pkey_tbl_len, "limited membership");
    end->attr.pkey_index = index;
    expect_loss(connect_impatiently(end));
}

CHECK(attach_needs_an_mlid, SOLO | UD, "A QP is attached to a group only with a multicast LID.",
      LINUX("core/verbs.c, is_valid_mcast_lid"))
{
    struct end *end = open_local();
    union ibv_gid group = {.raw = {0xff, 0x12, [15] = 1}};

    need(dev.attr.max_mcast_grp > 0, "multicast");
    climb_to(end, IBV_QPS_RTS);
    EXPECT_ERRNO(ibv_attach_mcast(end->qp, &group, dev.port.lid), EINVAL);
    EXPECT_ERRNO(ibv_attach_mcast(end->qp, &group, 0xffff), EINVAL);
    MUST(ibv_attach_mcast(end->qp, &group, FIRST_MLID));
    EXPECT_ERRNO(ibv_detach_mcast(end->qp, &group, FIRST_MLID + 1), EINVAL);
    MUST(ibv_detach_mcast(end->qp, &group, FIRST_MLID));
}

static void expect_own_record(const struct rdma_cm_id *id)
{
    const struct ibv_sa_path_rec *record = id->route.path_rec;

    EXPECT_EQ(id->route.num_paths, 1);
    EXPECT_EQ(be16toh(record->slid) >> dev.port.lmc, dev.port.lid >> dev.port.lmc);
    EXPECT_EQ(be16toh(record->dlid) >> dev.port.lmc, dev.port.lid >> dev.port.lmc);
    expect_same(&record->sgid, &dev.gid, sizeof(dev.gid));
    expect_same(&record->dgid, &dev.gid, sizeof(dev.gid));
    EXPECT(record->mtu >= IBV_MTU_256 && record->mtu <= dev.port.active_mtu);
    EXPECT_NE(be16toh(record->pkey) & ~FULL_MEMBER, 0);
}

CHECK(route_is_a_path_record, PAIR,
      "Both ends of a connection by IP address have a path record with the ports' LIDs and GIDs.",
      MAN("rdma_resolve_route"))
{
    need_infiniband();
    expect_own_record(ESTABLISHED()->id);
}

CHECK(connect_by_gid, PAIR,
      "An id listens at an AF_IB address. A request to it has 92 bytes of private data, as there "
      "is no IP header.",
      MAN("rdma_bind_addr") "; " LINUX("core/cma.c, cma_user_data_offset"))
{
    need_infiniband();

    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_id *id = make_id(channel, RDMA_PS_TCP);
    struct sockaddr_ib address = {.sib_family = AF_IB,
                                  .sib_pkey = htobe16(pkey_at(0) | FULL_MEMBER),
                                  .sib_sid = htobe64(RDMA_IB_IP_PS_TCP),
                                  .sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK)};
    struct rdma_conn_param *offered = parameters(92, 7);

    memcpy(&address.sib_addr, &dev.gid, sizeof(dev.gid));
    ON (B) {
        MUST_SYS(rdma_bind_addr(id, (struct sockaddr *)&address));
        MUST_SYS(rdma_listen(id, 1));
        EXPECT(id->verbs && rdma_get_local_addr(id)->sa_family == AF_IB);
        memcpy(&address, rdma_get_local_addr(id), sizeof(address));
    }
    SHARE(B, address);
    ON (A) {
        MUST_SYS(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, self.patience_ms));
        expect_cm_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        MUST_SYS(rdma_resolve_route(id, self.patience_ms));
        expect_cm_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        expect_own_record(id);
        OPEN(.id = id);
        MUST_SYS(rdma_connect(id, offered));
    }
    ON (B) {
        struct cm_event request = expect_cm_event(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);

        /* Linux's cma_format_hdr() writes its version over the first byte. */
        fill(request.data, 1, 7);
        expect_private_data(&request, 92, 7);
        EXPECT_EQ(rdma_get_peer_addr(request.event.id)->sa_family, AF_IB);
        OPEN(.id = request.event.id);
        MUST_SYS(rdma_accept(request.event.id, parameters(0, 0)));
    }
    ON (A)
        expect_cm_event(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
    ON (B)
        expect_cm_event(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
}
