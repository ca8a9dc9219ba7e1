port = static_library(
  'port',
  files(
    'devices.c',
    'ip_route.c',
    'port.c',
  ),
  link_with: wire,
  kwargs: layer,
)
