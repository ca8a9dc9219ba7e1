link = static_library(
  'link',
  files(
    'gate.c',
    'mappings.c',
    'page_file.c',
    'rendezvous.c',
    'ring.c',
    'udp_filter.c',
    'udp_groups.c',
    'udp_receiver.c',
    'udp_sender.c',
    'udp_socket.c',
    'udp_steering.c',
  ),
  link_with: wire,
  kwargs: layer,
)
