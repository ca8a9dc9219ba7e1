port = static_library(
  'port',
  files(
    'port.c',
    'subnet.c',
  ),
  link_with: wire,
  kwargs: layer,
)
