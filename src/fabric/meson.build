fabric = static_library(
  'fabric',
  files(
    'counters.c',
    'fabric.c',
    'roster.c',
    'rule_file.c',
    'sweep.c',
  ),
  link_with: base,
  kwargs: layer,
)
