/* A program's firmware commands, and whatever it writes into the queues that they have made. */
#include "fuzz.h"
#include "lone_adapter.h"

#include "verbs/mlx5/devx/devx.h"

#include <stdlib.h>

enum {
    STEP_GENERAL,
    STEP_CREATE,
    STEP_MODIFY,
    STEP_QUERY,
    STEP_DESTROY,
    STEP_SUBSCRIBE,
    STEP_STORE,
    STEP_KINDS
};

enum { MAX_OBJECTS = 8, MEMORY_SIZE = 1 << 16, RECORDS_AT = 0x8000, KEEPS_NUMBER = 0x80 };

const unsigned target_kinds = STEP_KINDS;

/* These last for all runs, so that their numbers stay the same. */
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct mlx5dv_devx_umem *umem;
static struct mlx5dv_devx_uar *uar;
static struct mlx5dv_devx_event_channel *channel;
static uint8_t *memory;

static struct mlx5dv_devx_obj *objects[MAX_OBJECTS];
static int result; /* of the last call */

void target_prepare(void)
{
    lone_fabric_start("roce");
    REQUIRE(setenv("SOFTHCA_MLX5", "1", 1) == 0);

    struct ibv_device **devices = ibv_get_device_list(NULL);

    REQUIRE(devices && (context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
    ibv_free_device_list(devices);
    cq = ibv_create_cq(context, 1024, NULL, NULL, 0);
    srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    memory = aligned_alloc(MLX5_BLOCK, MEMORY_SIZE);
    umem = mlx5dv_devx_umem_reg(context, memory, MEMORY_SIZE, 0);
    uar = mlx5dv_devx_alloc_uar(context, 0);
    channel = mlx5dv_devx_create_event_channel(context,
                                               MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA);
    REQUIRE(cq && srq && umem && uar && channel);
}

void target_start(void)
{
    memset(memory, 0, MEMORY_SIZE);
}

static void destroy(struct mlx5dv_devx_obj **object)
{
    if (*object && !(result = mlx5dv_devx_obj_destroy(*object)))
        *object = NULL;
}

/* A QP's number depends on earlier runs, so it is filled in unless the step says otherwise. */
static void give_command(unsigned kind, struct mlx5dv_devx_obj **object, bool keeps_number,
                         struct input *input)
{
    size_t in_size = take(input, 2) % MAX_STEP_SIZE, out_size = take(input, 2) % MAX_STEP_SIZE;
    uint8_t *in = take_block(input, in_size), *out = malloc(out_size);

    if (*object && kind >= STEP_MODIFY && in_size >= 16 && !keeps_number)
        fw_put(in, FW_NUMBER, ((struct devx_object *)*object)->number);
    result = ENOENT;
    if (kind == STEP_GENERAL)
        result = mlx5dv_devx_general_cmd(context, in, in_size, out, out_size);
    else if (kind == STEP_CREATE && !*object)
        result =
            (*object = mlx5dv_devx_obj_create(context, in, in_size, out, out_size)) ? 0 : errno;
    else if (kind == STEP_MODIFY && *object)
        result = mlx5dv_devx_obj_modify(*object, in, in_size, out, out_size);
    else if (kind == STEP_QUERY && *object)
        result = mlx5dv_devx_obj_query(*object, in, in_size, out, out_size);
    if (!result || result == EREMOTEIO)
        REQUIRE(!out[0] == !result);
    free(in);
    free(out);
}

/* The watcher looks at once, so that a run does not depend on its timer. */
static void store(struct input *input)
{
    struct shard *shard = verb_open_all();
    size_t offset = take(input, 2);

    take_bytes(input, memory + offset, MIN(input->size, MEMORY_SIZE - offset));
    if (shard->doorbells)
        shard->doorbells->look(shard->doorbells);
    shard_leave(shard);
}

void target_step(unsigned kind, struct input *input)
{
    uint8_t choice = take(input, 1);
    struct mlx5dv_devx_obj **object = &objects[choice % MAX_OBJECTS];

    if (kind <= STEP_QUERY)
        give_command(kind, object, choice & KEEPS_NUMBER, input);
    else if (kind == STEP_DESTROY)
        destroy(object);
    else if (kind == STEP_SUBSCRIBE)
        result = mlx5dv_devx_subscribe_devx_event(channel, *object, sizeof(uint16_t),
                                                  &(uint16_t){take(input, 1)}, 0);
    else
        store(input);
}

/* The first pass takes the QPs, and so frees the queues that they use. */
void target_finish(void)
{
    for (unsigned i = 0; i < 2 * MAX_OBJECTS; i++)
        destroy(&objects[i % MAX_OBJECTS]);
    for (unsigned i = 0; i < MAX_OBJECTS; i++)
        REQUIRE(!objects[i]);
    REQUIRE(pd_of(pd)->users == 1 && !cq_of(cq)->users && !srq_of(srq)->users);
}

static uint8_t command[0x140];

static void set(unsigned place, unsigned width, uint64_t value)
{
    fw_put(command, FW_FIELD(place, width), value);
}

static void give(unsigned kind, uint8_t object, enum fw_opcode opcode)
{
    set(0, 16, opcode);
    put(object, 1);
    put(sizeof(command), 2);
    put(sizeof(command), 2);
    put_without_last_zeroes(command, sizeof(command));
    play(kind);
    EXPECT(!result);
    memset(command, 0, sizeof(command));
}

static uint32_t number_of(unsigned object)
{
    return ((struct devx_object *)objects[object])->number;
}

static void make_queues(void)
{
    set(0xa0, 32, umem->umem_id);
    set(0xe3, 5, 4);
    set(0xe8, 24, uar->page_id);
    set(0x138, 8, DEVX_FIRST_EQ);
    set(0x240, 64, RECORDS_AT);
    set(0x2c0, 32, umem->umem_id);
    give(STEP_CREATE, 0, FW_CREATE_CQ);
    PLAY(STEP_SUBSCRIBE, 0, 0);
    EXPECT(!result);

    set(0x108, 4, FW_QUEUE_READY);
    set(0x2c8, 24, pd->handle);
    set(0x300, 64, RECORDS_AT + 8);
    set(0x38c, 4, 5);
    set(0x39b, 5, 3);
    set(0x3c0, 32, umem->umem_id);
    set(0x3e0, 32, umem->umem_id);
    set(0x400, 64, 0x1000);
    give(STEP_CREATE, 1, FW_CREATE_RMP);
}

static void make_qp(enum fw_service_type service)
{
    make_queues();
    set(0xc8, 8, service);
    set(0xe8, 24, pd->handle);
    set(0x111, 4, 3);
    set(0x128, 24, uar->page_id);
    set(0x4a8, 24, number_of(0));
    set(0x5a8, 24, cq->handle);
    set(0x5c0, 64, RECORDS_AT + 16);
    set(0x625, 3, 1);
    set(0x628, 24, number_of(1));
    set(0x7e0, 32, umem->umem_id);
    set(0x800, 64, 0x2000);
    set(0x840, 32, umem->umem_id);
    give(STEP_CREATE, 2, FW_CREATE_QP);
    set(0x2a8, 8, 1);
    give(STEP_MODIFY, 2, FW_RST2INIT_QP);
    set(0x100, 3, IBV_MTU_1024);
    set(0x1c8, 8, 3);
    set(0x240, 64, 0xffff7f000001);
    give(STEP_MODIFY, 2, FW_INIT2RTR_QP);
    give(STEP_MODIFY, 2, FW_RTR2RTS_QP);

    /* An entry of zeroes is posted, and fails. */
    PLAY(STEP_STORE, 0, RECORDS_AT >> 8, 16 + 4, 0, 0, 0, 1);
    give(STEP_QUERY, 2, FW_QUERY_QP);
    give(STEP_MODIFY, 2, FW_2ERR_QP);
    give(STEP_MODIFY, 2, FW_2RST_QP);
    PLAY(STEP_DESTROY, 2);
    EXPECT(!result);
}

static void connected(void)
{
    make_qp(FW_RC);
}

static void datagrams(void)
{
    make_qp(FW_UD);
}

static void initiator(void)
{
    make_qp(FW_DC);
}

static void target_and_key(void)
{
    give(STEP_GENERAL, 0, FW_QUERY_HCA_CAP);
    give(STEP_GENERAL, 0, FW_QUERY_LAG);
    set(0xc8, 24, cq->handle);
    set(0x128, 24, srq->handle);
    set(0x148, 24, pd->handle);
    set(0x1c5, 3, IBV_MTU_1024);
    give(STEP_CREATE, 0, FW_CREATE_DCT);
    set(0x91, 7, 0x7f);
    set(0xa0, 24, WIRE_24_BITS);
    set(0xe8, 24, pd->handle);
    set(0x140, 64, 100);
    set(0x25b, 5, 12);
    set(0x300, 32, 2);
    give(STEP_CREATE, 1, FW_CREATE_MKEY);
}

void target_make_seeds(void)
{
    seed("connected", connected);
    seed("datagrams", datagrams);
    seed("initiator", initiator);
    seed("target-and-key", target_and_key);
}
