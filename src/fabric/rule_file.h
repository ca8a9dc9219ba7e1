/*
 * The fault rules of a running fabric. `softhca fault` appends a line to this file, and then knocks
 * at each member: it connects and says nothing. Whoever has taken rules from the file keeps a
 * shared lock on it, so rules that nobody holds are left from an earlier job, and are dropped.
 */
#pragma once

#include "fabric/fabric.h"

/* Opens and holds the file, emptied if its rules were stale. Returns it, or a negative errno. */
int rule_file_open(const struct fabric *fabric, bool may_create);

bool rule_file_is_empty(int file);

/* Whether a member that joined now might find rules. Needs no open fabric. */
bool rule_file_may_have_rules(const struct settings *settings);
