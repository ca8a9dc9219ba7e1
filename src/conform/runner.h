/* Runs a check in processes of its own. The caller's process never touches the device. */
#pragma once

#include "conform/catalog.h"

/* Fills in the entry's verdict, detail and time. Returns, within the check's time limit and with
 * none of its processes left, 0 or a negative errno if the check could not be started. */
int run_entry(struct entry *entry, int patience_ms);
