netlink_sources = files(
  'linux_counters.c',
  'netlink/devices.c',
  'netlink/holders.c',
  'netlink/messages.c',
  'netlink/requests.c',
  'netlink/resources.c',
)

preload_sources = netlink_sources + files(
  'closing.c',
  'devices.c',
  'directories.c',
  'entrances.c',
  'exec.c',
  'heap_calls.c',
  'mapping_calls.c',
  'names.c',
  'paths.c',
  'process.c',
  'rdma_cm.c',
  'reading.c',
  'sockets.c',
  'tree.c',
  'umad.c',
  'valgrind.c',
  'view.c',
  'view_counters.c',
  'view_pci.c',
  'view_port.c',
  'walks.c',
)

# They must end in a tail call, which any instrumentation would prevent.
preload_dlopen = static_library(
  'dlopen',
  'dlopen.c',
  'dlsym.c',
  c_args: [
    '-O2',
    '-foptimize-sibling-calls',
    '-fno-sanitize=all',
    '-fno-stack-protector',
    '-fno-profile-arcs',
    '-fno-lto',
  ],
  kwargs: layer,
)
