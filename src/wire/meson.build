wire = static_library(
  'wire',
  files(
    'address.c',
    'packet.c',
  ),
  link_with: base,
  kwargs: layer,
)
