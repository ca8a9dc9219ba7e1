fabric = static_library(
  'fabric',
  files(
    'fabric.c',
    'sweep.c',
  ),
  link_with: base,
  kwargs: layer,
)
