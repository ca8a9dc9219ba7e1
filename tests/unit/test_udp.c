/* The UDP link and its steering, on the loopback interface of a network namespace of its own. */
#include "base/bytes.h"
#include "base/clock.h"
#include "link/udp/filter.h"
#include "link/udp/groups.h"
#include "link/udp/link.h"
#include "link/udp/receiver.h"
#include "link/udp/sender.h"
#include "link/udp/steering.h"
#include "unit.h"

#include <errno.h>
#include <ftw.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOOPBACK = 1, MEMBERS = 6, SKIPPED = 77, PATIENCE_MS = 20000, MAD_SIZE = 256 };

#define SERVICE(member) (0x01060000 + 7000 + (member))
#define BLOCK(member)   (100 + 1500 * (member))

static char directory[64];
static uint64_t discards;
static struct udp_sender *sender;
static struct wire_path ipv4 = {.local.bytes = {[10] = 0xff, 0xff, 127, 0, 0, 1},
                                .remote.bytes = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
static struct wire_path ipv6 = {.local.bytes = {[15] = 1}, .remote.bytes = {[15] = 1}};

/* Shared with the members. A packet's PSN says which round it is of, and whom it is for. */
static struct {
    atomic_uint round, arrived_home;
} * score;
static pid_t members[MEMBERS];

static void send_packet(const struct wire_path *path, struct wire_packet packet, void *payload)
{
    struct iovec piece = {payload, packet.length};

    packet.pkey = WIRE_DEFAULT_PKEY;
    assert_int_equal(udp_send(sender, path, &packet, &piece, 1), 0);
}

struct end {
    struct udp_steering steering;
    struct udp_receiver *receiver;
};

static bool open_end(struct end *end)
{
    if (udp_steering_open(&end->steering, directory, LOOPBACK))
        return false;
    end->steering.address = ipv4.local;
    return udp_receiver_create(&end->steering.socket, &end->receiver) == 0;
}

static void close_end(struct end *end)
{
    udp_receiver_destroy(end->receiver);
    udp_steering_close(&end->steering);
}

static struct udp_arrival next_arrival(struct end *end)
{
    struct pollfd readable = {end->steering.socket.fd, POLLIN, 0};
    struct udp_arrival arrival;

    while (!udp_receiver_next(end->receiver, &arrival)) {
        assert_int_equal(poll(&readable, 1, PATIENCE_MS), 1);
        udp_receiver_fill(end->receiver);
    }
    return arrival;
}

static void packets_arrive_whole_with_their_path(void **state)
{
    static const uint32_t lengths[] = {4096, 4096, 4096, 1, 0, 1024, 1024, 4095, 2, 3, 3, 3};
    static uint8_t payload[WIRE_MAX_MTU + ARRAY_SIZE(lengths)];
    struct wire_path paths[] = {ipv4, ipv6};
    struct end end = {0};

    (void)state;
    for (size_t i = 0; i < sizeof(payload); i++)
        payload[i] = i % 251;
    paths[1].flow_label = 0x12345;
    assert_true(open_end(&end));
    for (struct wire_path *path = paths; path < paths + 2; path++) {
        path->hop_limit = 9;
        path->traffic_class = 0x68;
        for (uint32_t i = 0; i < ARRAY_SIZE(lengths); i++)
            send_packet(
                path,
                (struct wire_packet){
                    .opcode = WIRE_SEND_ONLY, .dest_qpn = 0x4321, .psn = i, .length = lengths[i]},
                payload + i);
        assert_true(udp_flush(sender));
        for (uint32_t i = 0; i < ARRAY_SIZE(lengths); i++) {
            struct udp_arrival arrival = next_arrival(&end);

            assert_int_equal(arrival.verdict, UDP_GOOD);
            assert_int_equal(arrival.packet.psn, i);
            assert_int_equal(arrival.packet.length, lengths[i]);
            assert_memory_equal(arrival.packet.payload, payload + i, lengths[i]);
            assert_true(wire_gid_equal(&arrival.path->local, &path->remote));
            assert_int_equal(arrival.path->hop_limit, 64); /* the route's */
            assert_int_equal(arrival.path->traffic_class, 0x68);
            assert_int_equal(arrival.path->flow_label, path->flow_label);
        }
    }
    assert_int_equal(discards, 0);
    close_end(&end);
}

/* The first and third are requests for the QP that ends. Those that stay need new ICRCs. */
static void withdrawn_requests_do_not_leave(void **state)
{
    static const struct wire_packet packets[] = {
        {.opcode = WIRE_SEND_ONLY, .dest_qpn = 0x4321, .psn = 0, .length = 8},
        {.opcode = WIRE_SEND_ONLY, .dest_qpn = 0x4322, .psn = 1, .length = 8},
        {.opcode = WIRE_SEND_ONLY, .dest_qpn = 0x4321, .psn = 2, .length = 8},
        {.opcode = WIRE_ACK, .dest_qpn = 0x4321, .psn = 3},
        {.opcode = WIRE_SEND_ONLY, .dest_qpn = 0x4321, .psn = 4, .length = 8},
    };
    static uint8_t payload[8];
    struct end end = {0};

    (void)state;
    assert_true(open_end(&end));
    for (size_t i = 0; i < ARRAY_SIZE(packets); i++)
        send_packet(&ipv4, packets[i], payload);
    udp_withdraw(sender, &ipv4.remote, 0x4321);
    send_packet(&ipv4, (struct wire_packet){.opcode = WIRE_ACK, .dest_qpn = 0x4321, .psn = 5},
                payload);
    assert_true(udp_flush(sender));
    for (uint32_t psn = 1; psn <= 5; psn += 2) {
        struct udp_arrival arrival = next_arrival(&end);

        assert_int_equal(arrival.verdict, UDP_GOOD);
        assert_int_equal(arrival.packet.psn, psn);
    }
    close_end(&end);
}

enum { GROUP_BIT = 1, IPV6_BIT = 2, HOP_LIMIT_BIT = 4, TRAIN_BIT = 8, LARGE_BIT = 16, SHAPES = 32 };

static const struct wire_gid group = {.bytes = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

static void exchange(struct end *end, unsigned shape)
{
    static uint8_t payload[100];
    struct wire_path path = shape & IPV6_BIT ? ipv6 : ipv4;
    struct wire_packet packet = {.opcode = WIRE_SEND_ONLY, .length = shape & LARGE_BIT ? 100 : 8};
    bool is_multicast = (shape & (GROUP_BIT | IPV6_BIT)) == GROUP_BIT;
    unsigned count = shape & TRAIN_BIT ? 3 : 1;

    path.hop_limit = shape & HOP_LIMIT_BIT ? 9 : 0;
    if (is_multicast)
        path.remote = group;
    for (unsigned i = 0; i < count; i++)
        send_packet(&path, packet, payload);
    assert_true(udp_flush(sender));
    for (unsigned i = 0; i < count; i++) {
        struct udp_arrival arrival = next_arrival(end);

        assert_int_equal(arrival.verdict, UDP_GOOD);
        assert_int_equal(arrival.packet.length, packet.length);
        assert_int_equal(arrival.path->hop_limit, is_multicast ? path.hop_limit ?: 1 : 64);
    }
}

/* A streak of like trains changes the socket's options. */
static void a_streak_leaves_no_mark_on_the_next_train(void **state)
{
    struct udp_groups groups;
    struct end end = {0};

    (void)state;
    assert_true(open_end(&end));
    udp_groups_init(&groups, &end.steering.socket, LOOPBACK);
    assert_int_equal(udp_groups_join(&groups, &group), 0);
    for (unsigned streak = 0; streak < SHAPES; streak++) {
        for (int i = 0; i < 40; i++)
            exchange(&end, streak);
        for (unsigned next = 0; next < SHAPES; next++)
            exchange(&end, next);
    }
    udp_groups_destroy(&groups);
    close_end(&end);
}

static void bad_datagrams_are_told_apart(void **state)
{
    static const struct {
        size_t size;
        uint8_t opcode;
        enum udp_verdict verdict;
    } cases[] = {
        {0, WIRE_SEND_ONLY, UDP_MALFORMED},    {15, WIRE_SEND_ONLY, UDP_MALFORMED},
        {18, WIRE_SEND_ONLY, UDP_MALFORMED},   {20, WIRE_WRITE_ONLY, UDP_MALFORMED},
        {24, UDP_PROBE_OPCODE, UDP_MALFORMED}, {5000, WIRE_SEND_ONLY, UDP_MALFORMED},
        {20, WIRE_SEND_ONLY, UDP_BAD_ICRC},
    };
    static uint8_t bytes[5000];
    union udp_address address;
    struct end end = {0};

    (void)state;
    assert_true(open_end(&end));
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        bytes[0] = cases[i].opcode;
        assert_int_equal(sendto(end.steering.socket.fd, bytes, cases[i].size, 0, &address.any,
                                udp_address_of(&address, &ipv4.remote)),
                         cases[i].size);

        struct udp_arrival arrival = next_arrival(&end);

        assert_int_equal(arrival.verdict, cases[i].verdict);
        assert_false(udp_steering_take_probe(&end.steering, arrival.bytes, arrival.size));
    }
    close_end(&end);
}

static void more_groups_than_one_socket_may_join(void **state)
{
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                 .dest_qpn = WIRE_MULTICAST_QPN};
    struct wire_path path = ipv4;
    struct udp_groups groups;
    struct end end = {0};

    (void)state;
    assert_true(open_end(&end));
    udp_groups_init(&groups, &end.steering.socket, LOOPBACK);
    for (uint8_t i = 0; i < 50; i++) {
        path.remote = wire_gid_from_ipv4((uint8_t[]){239, 1, 1, i});
        assert_int_equal(udp_groups_join(&groups, &path.remote), 0);
        if (i % 2)
            udp_groups_leave(&groups, &path.remote);
    }
    for (uint8_t i = 0; i < 50; i++) {
        path.remote = wire_gid_from_ipv4((uint8_t[]){239, 1, 1, i});
        send_packet(&path, packet, &packet);
    }
    assert_true(udp_flush(sender));
    for (uint8_t i = 0; i < 50; i += 2)
        assert_int_equal(next_arrival(&end).path->local.bytes[15], i);
    udp_groups_destroy(&groups);
    close_end(&end);
}

static void a_stranger_on_the_port_is_not_joined(void **state)
{
    struct udp_socket stranger;
    struct udp_steering steering;

    (void)state;
    assert_int_equal(udp_socket_open(&stranger, LOOPBACK), 0);
    assert_int_equal(udp_socket_set(&stranger, SOL_SOCKET, SO_REUSEPORT, true), 0);
    assert_int_equal(udp_socket_bind(&stranger, WIRE_ROCE_UDP_PORT), 0);
    assert_int_equal(udp_steering_open(&steering, directory, LOOPBACK), -EADDRINUSE);
    udp_socket_close(&stranger);
}

static unsigned delivered;

static void count_delivery(void *peer, const struct wire_packet *packet,
                           const struct link_envelope *envelope)
{
    (void)peer, (void)packet, (void)envelope;
    delivered++;
}

static bool meet(struct link_peer *peer)
{
    (void)peer;
    return true;
}

static void send_to_block(const struct wire_path *path, uint32_t block, uint32_t psn)
{
    struct wire_packet packet = {
        .opcode = WIRE_ACK, .dest_qpn = block << FABRIC_BLOCK_BITS, .psn = psn};

    send_packet(path, packet, &packet);
    assert_true(udp_flush(sender));
}

/* What came before the exit is delivered, and what comes after goes to one who stays. */
static void exit_at_address(const struct wire_gid *address)
{
    static const struct link_upcalls upcalls = {.deliver = count_delivery, .met = meet};
    struct udp_link_config config = {.directory = directory, .interface_index = LOOPBACK};
    struct port_counters counters = {0};
    struct link_owner owner = {.upcalls = &upcalls, .counters = &counters};
    struct link *leaver;
    struct end stayer = {0};

    assert_int_equal(watch_set_open(&owner.watches), 0);
    assert_int_equal(udp_link_open(&owner, &config, &leaver), 0);
    assert_true(open_end(&stayer));
    udp_link_set_address(leaver, address);
    leaver->ops->steer(leaver, LINK_BLOCK, BLOCK(0), true);
    udp_steering_add(&stayer.steering, BLOCK(1));
    send_to_block(&ipv4, BLOCK(0), 0);
    send_to_block(&ipv6, BLOCK(0), 0);
    send_to_block(&ipv6, BLOCK(1), 1); /* once this has come, so have those */
    assert_int_equal(next_arrival(&stayer).packet.psn, 1);

    delivered = 0;
    leaver->ops->exit(leaver);
    assert_int_equal(delivered, 2);
    send_to_block(&ipv4, BLOCK(0), 2);
    assert_int_equal(next_arrival(&stayer).packet.psn, 2);
    send_to_block(&ipv6, BLOCK(0), 3);
    assert_int_equal(next_arrival(&stayer).packet.psn, 3);

    leaver->ops->close(leaver);
    close_end(&stayer);
    watch_set_close(&owner.watches);
}

static void an_exit_loses_no_packet(void **state)
{
    (void)state;
    exit_at_address(&ipv4.local);
    exit_at_address(&ipv6.local);
}

static void one_survey_serves_all_who_hear_of_a_departure(void **state)
{
    const uint64_t now = clock_now(), offsets[] = {10 * MICROSECOND, 0, 20 * MICROSECOND};
    struct end ends[ARRAY_SIZE(offsets)] = {0};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
        assert_true(open_end(&ends[i]));

    unsigned before = ends->steering.table->surveys;

    for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
        udp_steering_review(&ends[i].steering);
        udp_steering_advance(&ends[i].steering, now + offsets[i]);
    }
    assert_int_equal(ends->steering.table->surveys, before + 1);
    for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
        close_end(&ends[i]);
}

static _Noreturn void serve(unsigned member, int ready)
{
    struct udp_arrival arrival;
    struct end end;

    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || !open_end(&end))
        _exit(1);
    udp_steering_add(&end.steering, udp_service_key(SERVICE(member + 1)));
    udp_steering_add(&end.steering, BLOCK(member));
    udp_steering_add(&end.steering, udp_service_key(SERVICE(member)));
    udp_steering_remove(&end.steering, udp_service_key(SERVICE(member + 1)));
    if (write(ready, "", 1) != 1)
        _exit(1);
    for (;;) {
        struct pollfd fds[] = {{end.steering.socket.fd, POLLIN, 0},
                               {end.steering.departures, POLLIN, 0}};

        poll(fds, ARRAY_SIZE(fds), end.steering.next_survey == TIME_NEVER ? -1 : 1);
        if (fds[1].revents)
            udp_steering_review(&end.steering);
        udp_steering_advance(&end.steering, clock_now());
        udp_receiver_fill(end.receiver);
        while (udp_receiver_next(end.receiver, &arrival))
            if (!udp_steering_take_probe(&end.steering, arrival.bytes, arrival.size) &&
                arrival.packet.psn == score->round * MEMBERS + member)
                score->arrived_home++;
    }
}

static void start_member(unsigned member)
{
    int ready[2];
    char byte;

    assert_int_equal(pipe(ready), 0);
    members[member] = fork();
    assert_true(members[member] >= 0);
    if (!members[member])
        serve(member, ready[1]);
    close(ready[1]);
    assert_int_equal(read(ready[0], &byte, 1), 1);
    close(ready[0]);
}

static void signal_member(unsigned member, int signal)
{
    if (!members[member])
        return;
    kill(members[member], signal);
    waitpid(members[member], NULL, WUNTRACED | WCONTINUED);
    if (signal == SIGKILL)
        members[member] = 0;
}

/* One packet of each kind that the filter tells apart. Returns how many. */
static unsigned send_every_kind(unsigned member)
{
    const uint32_t id = BLOCK(member) << 18 | 0x155;
    const struct {
        uint16_t attribute;
        uint32_t offset, value;
    } datagrams[] = {
        {0x10, 36, SERVICE(member)}, /* REQ */
        {0x17, 36, SERVICE(member)}, /* SIDR_REQ */
        {0x13, 28, id},              /* REP */
        {0x18, 24, id},              /* SIDR_REP */
    };
    struct wire_packet packet = {.opcode = WIRE_SEND_ONLY,
                                 .dest_qpn = BLOCK(member) << FABRIC_BLOCK_BITS | 0x3ff,
                                 .psn = score->round * MEMBERS + member};

    send_packet(&ipv4, packet, &packet);
    send_packet(&ipv6, packet, &packet);
    packet.opcode = WIRE_UD | WIRE_SEND_ONLY;
    packet.dest_qpn = WIRE_GSI_QPN;
    packet.length = MAD_SIZE;
    for (size_t i = 0; i < ARRAY_SIZE(datagrams); i++) {
        uint8_t mad[MAD_SIZE] = {0};

        store_be16(mad + 16, datagrams[i].attribute);
        store_be32(mad + datagrams[i].offset, datagrams[i].value);
        send_packet(&ipv4, packet, mad);
    }
    return 2 + ARRAY_SIZE(datagrams);
}

/* Fails unless, before long, five rounds in a row all go straight to the members in `running`. */
static void expect_steering(unsigned running)
{
    uint64_t give_up = clock_now() + PATIENCE_MS * MILLISECOND;

    for (int perfect = 0; perfect < 5;) {
        unsigned sent = 0;

        assert_true(clock_now() < give_up);
        score->round++;
        score->arrived_home = 0;
        for (unsigned member = 0; member < MEMBERS; member++)
            if (running >> member & 1)
                sent += send_every_kind(member);
        assert_true(udp_flush(sender));
        for (int wait = 0; wait < 200 && score->arrived_home < sent; wait++)
            usleep(500);
        perfect = score->arrived_home == sent ? perfect + 1 : 0;
    }
}

static void steering_follows_arrivals_deaths_and_stops(void **state)
{
    (void)state;
    for (unsigned member = 0; member < MEMBERS; member++)
        start_member(member);
    expect_steering(0x3f);

    signal_member(0, SIGKILL); /* the kernel moves the last socket into its place */
    expect_steering(0x3e);

    signal_member(4, SIGSTOP); /* now the last, and about to be moved unawares */
    signal_member(1, SIGKILL);
    signal_member(2, SIGKILL);
    expect_steering(0x28);

    start_member(1);
    start_member(0);
    expect_steering(0x2b);

    signal_member(4, SIGCONT);
    expect_steering(0x3b);
}

static int set_up(void **state)
{
    struct udp_sender_config config = {.interface = LOOPBACK, .discards = &discards};

    (void)state;
    snprintf(directory, sizeof(directory), "/tmp/softhca-udp-XXXXXX");
    score = mmap(NULL, sizeof(*score), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return score == MAP_FAILED || !mkdtemp(directory) || udp_sender_create(&config, &sender);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static int tear_down(void **state)
{
    (void)state;
    for (unsigned member = 0; member < MEMBERS; member++)
        signal_member(member, SIGKILL);
    udp_sender_destroy(sender);
    return nftw(directory, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

static bool enter_private_network(void)
{
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};

    if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET))
        return false;

    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    bool is_up = ioctl(fd, SIOCSIFFLAGS, &loopback) == 0;

    close(fd);
    return is_up;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packets_arrive_whole_with_their_path),
        cmocka_unit_test(withdrawn_requests_do_not_leave),
        cmocka_unit_test(a_streak_leaves_no_mark_on_the_next_train),
        cmocka_unit_test(bad_datagrams_are_told_apart),
        cmocka_unit_test(more_groups_than_one_socket_may_join),
        cmocka_unit_test(a_stranger_on_the_port_is_not_joined),
        cmocka_unit_test(an_exit_loses_no_packet),
        cmocka_unit_test(one_survey_serves_all_who_hear_of_a_departure),
        cmocka_unit_test(steering_follows_arrivals_deaths_and_stops),
    };

    if (!enter_private_network()) {
        printf("skipped: cannot make a network namespace: %s\n", strerror(errno));
        return SKIPPED;
    }
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
