/* Messages of a gibibyte. Each process needs that much memory. */
#include "conform/work.h"

#define GROUP "huge"

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {{"send", SEND}, {"write", WRITE}, {"read", READ}};

CHECK(gibibyte, PAIR | HEAVY, "A message of 1 GiB arrives whole, if max_msg_sz allows it.",
      MAN("ibv_query_port"), ROWS(operations))
{
    enum ibv_wr_opcode opcode = ((const struct operation *)self.row)->opcode;
    size_t length = 1024 * MIB;

    need(dev.port.max_msg_sz >= length, "messages of 1 GiB");
    struct end *end = CONNECT(.size = length);

    self.patience_ms *= 20;
    if (self.side == (opcode == READ ? B : A))
        fill(end->buffer, length, 1);
    post_recv(end, 1, 0, length);
    ON (A)
        perform_op(end, opcode, 0, length);
    if (self.side == B && opcode == SEND)
        expect_received(end, 1, length);
    expect_bytes(end->buffer, length, 1);
}
