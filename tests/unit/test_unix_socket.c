/* Passing descriptors to another member. */
#include "base/descriptor.h"
#include "base/unix_socket.h"
#include "unit.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

static void a_file_that_took_our_number_is_not_passed(void **state)
{
    int ends[2], received[UNIX_SOCKET_MAX_FDS];
    char byte = 0;

    (void)state;
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);

    int from = descriptor_keep(ends[0]), to = descriptor_keep(ends[1]);
    int ours[] = {descriptor_keep(eventfd(0, 0)), descriptor_keep(eventfd(0, 0))};

    assert_int_equal(unix_socket_send(from, &byte, 1, ours, 2), 0);
    assert_int_equal(unix_socket_receive(to, &byte, 1, received), 0);
    assert_true(received[1] >= 0);

    assert_int_equal(dup2(eventfd(0, 0), ours[1]), ours[1]);
    assert_int_equal(unix_socket_send(from, &byte, 1, ours, 2), -EBADF);
    assert_int_equal(unix_socket_receive(to, &byte, 1, received), -EAGAIN);
    assert_false(descriptor_is_kept(ours[1]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_that_took_our_number_is_not_passed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
