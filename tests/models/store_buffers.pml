/*
 * Shared memory as x86 processors show it, for the models that include this file.
 *
 * A store first waits in its CPU's buffer, and reaches memory later, in order. Until then only that
 * CPU sees it. So a load can overtake an earlier store to another variable, unless a fence stands
 * between them. Processors that reorder more than this are not modelled.
 *
 * The including model defines CPUS and VARIABLES. It reads and writes `memory` directly for
 * sequentially consistent operations, after a fence().
 */
byte memory[VARIABLES];
chan buffer[CPUS] = [2] of { byte, byte };

/* How many stores to a variable wait in a CPU's buffer, and the value of the newest. */
byte waiting[CPUS * VARIABLES], newest[CPUS * VARIABLES];

#define AT(cpu, variable) ((cpu) * VARIABLES + (variable))
#define LOAD(cpu, variable)                                                                        \
    (waiting[AT(cpu, variable)] -> newest[AT(cpu, variable)] : memory[variable])

inline store(cpu, variable, value) {
    atomic {
        buffer[cpu] ! variable, value;
        waiting[AT(cpu, variable)]++;
        newest[AT(cpu, variable)] = value
    }
}

inline fence(cpu) {
    empty(buffer[cpu])
}

active [CPUS] proctype drain() {
    byte variable, value;

end:
    do
    :: atomic {
        buffer[_pid] ? variable, value;
        memory[variable] = value;
        waiting[AT(_pid, variable)]--;
        if
        :: !waiting[AT(_pid, variable)] -> newest[AT(_pid, variable)] = 0
        :: else
        fi;
        variable = 0; value = 0
    }
    od
}
