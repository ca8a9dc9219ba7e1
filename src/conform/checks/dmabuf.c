/* Regions on a dmabuf. */
#include "base/later_verbs.h"
#include "conform/work.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define GROUP  "dmabuf"
#define SOURCE MAN("ibv_reg_mr")

enum { SIZE = 256 << 10, IOVA = 0x7000000 };

/* Laid out as Linux's struct udmabuf_create. */
struct export_request {
    uint32_t memfd, flags;
    uint64_t offset, size;
};

struct buffer {
    int fd;
    uint8_t *bytes;
    bool is_real;
};

/* A dmabuf from /dev/udmabuf; or else the file in memory that would be behind it. */
static struct buffer make_buffer(void)
{
    int file = memfd_create("conform", MFD_ALLOW_SEALING);

#ifdef RDMA_CORE_BEFORE_35
    need(ibv_reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
#endif
    MUST_SYS(ftruncate(file, SIZE));
    MUST_SYS(fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK));

    uint8_t *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int exporter = open("/dev/udmabuf", O_RDWR);
    int fd = exporter < 0 ? -1
                          : ioctl(exporter, _IOW('u', 0x42, struct export_request),
                                  &(struct export_request){file, 0, 0, SIZE});

    EXPECT(bytes != MAP_FAILED);
    return (struct buffer){fd < 0 ? file : fd, bytes, fd >= 0};
}

static struct ibv_mr *register_from(const struct buffer *buffer, size_t offset)
{
    struct ibv_mr *mr =
        ibv_reg_dmabuf_mr(dev.pd, offset, SIZE - offset, IOVA + offset, buffer->fd, FULL_ACCESS);

    need(mr || buffer->is_real || errno != EINVAL, "/dev/udmabuf");
    return expect_object("ibv_reg_dmabuf_mr", mr, true);
}

CHECK(carries_data, PAIR | RC,
      "A dmabuf region is addressed by its iova, for every operation, also once its descriptor is "
      "closed.",
      SOURCE)
{
    const size_t offset = 64 * KIB + 8, length = 100000;
    struct buffer buffer = make_buffer();
    struct ibv_mr *mr = register_from(&buffer, offset);
    struct end *end = CONNECT(.size = SIZE);
    struct ibv_sge sge = {IOVA + offset, length, mr->lkey};

    MUST_SYS(close(buffer.fd));
    offer(end, B, IOVA + offset, mr->rkey);
    ON (A) {
        fill(end->buffer, length, 1);
        perform_op(end, WRITE, 0, length);
    }
    ON (B) {
        expect_bytes(buffer.bytes + offset, length, 1);
        expect_bytes(buffer.bytes, offset, BLANK);
        MUST(try_post_recv(end, 1, &sge, 1));
    }
    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, length);

        fill(buffer.bytes + offset, length, 2);
        *wr->sg_list = sge;
        perform(end, wr);
    }
    ON (B)
        expect_received(end, 1, length);
    ON (A) {
        perform_op(end, READ, 0, length);
        expect_bytes(end->buffer, length, 2);
        perform_op(end, FETCH_ADD, 8, 8);
    }
    MUST(ibv_dereg_mr(mr));
}

CHECK(refusals, SOLO,
      "A bad descriptor gives EBADF; a range past the end, or an iova at another offset in its "
      "page, EINVAL.",
      SOURCE "; " LINUX("core/umem_dmabuf.c"))
{
    struct buffer buffer = make_buffer();

    MUST(ibv_dereg_mr(register_from(&buffer, 0)));
    EXPECT_ERRNO(IF_NULL(ibv_reg_dmabuf_mr(dev.pd, 0, SIZE, 0, -1, 0)), EBADF);
    EXPECT_ERRNO(IF_NULL(ibv_reg_dmabuf_mr(dev.pd, 8, SIZE, 8, buffer.fd, 0)), EINVAL);
    EXPECT_ERRNO(IF_NULL(ibv_reg_dmabuf_mr(dev.pd, 8, 8, 16, buffer.fd, 0)), EINVAL);
}
