memory = static_library(
  'memory',
  files(
    'aside.c',
    'changes.c',
    'disk_mappings.c',
    'guarded.c',
    'heap.c',
    'indirect.c',
    'kinds.c',
    'mappings.c',
    'page_file.c',
    'pins.c',
  ),
  dependencies: meson.get_compiler('c').find_library('dl'),
  link_with: hca,
  kwargs: layer,
)
