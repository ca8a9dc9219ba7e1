ethernet = static_library(
  'ethernet',
  files(
    'flow.c',
    'offload.c',
  ),
  link_with: wire,
  kwargs: layer,
)
