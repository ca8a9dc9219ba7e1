/* The /dev/infiniband/rdma_cm device, which the stock librdmacm drives by writing commands. */
#pragma once

/* Opens an event channel. Returns its descriptor, or -1 with errno set. */
int rdma_cm_open(int flags);

/* Ends the channels among descriptors that the program is about to close. Keeps errno. */
void rdma_cm_close_range(unsigned first, unsigned last);
