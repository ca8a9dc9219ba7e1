ethernet = static_library(
  'ethernet',
  files(
    'offload.c',
  ),
  link_with: wire,
  kwargs: layer,
)
