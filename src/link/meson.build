link = static_library(
  'link',
  files(
    'ether/ether.c',
    'ether/queue.c',
    'shm/gate.c',
    'shm/ring.c',
    'shm/spill.c',
    'udp/filter.c',
    'udp/groups.c',
    'udp/lane.c',
    'udp/receiver.c',
    'udp/sender.c',
    'udp/socket.c',
    'udp/steering.c',
  ),
  link_with: [wire, fabric],
  kwargs: layer,
)
