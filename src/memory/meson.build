memory = static_library(
  'memory',
  files(
    'aside.c',
    'changes.c',
    'heap.c',
    'pins.c',
  ),
  dependencies: meson.get_compiler('c').find_library('dl'),
  link_with: link,
  kwargs: layer,
)
