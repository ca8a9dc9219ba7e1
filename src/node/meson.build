node = static_library(
  'node',
  files(
    'devices.c',
    'grafts.c',
    'ip_route.c',
  ),
  link_with: fabric,
  kwargs: layer,
)
