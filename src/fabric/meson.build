fabric = static_library(
  'fabric',
  files(
    'access.c',
    'board.c',
    'counters.c',
    'fabric.c',
    'nodes.c',
    'roster.c',
    'rule_file.c',
    'sweep.c',
  ),
  link_with: port,
  kwargs: layer,
)
