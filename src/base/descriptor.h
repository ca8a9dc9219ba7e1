/*
 * The library's own descriptors in somebody else's process. A forked child must close them, or it
 * would hide its parent's death. Callers hold the host's lock.
 */
#pragma once

/* Records a new close-on-exec descriptor and moves it clear of 0 to 2. Passes -1 through. */
int descriptor_keep(int fd);

/* Closes a kept descriptor. Ignores -1. */
void descriptor_close(int fd);

/* In a forked child: closes every kept descriptor. */
void descriptors_close_all(void);
