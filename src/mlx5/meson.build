mlx5 = static_library(
  'mlx5',
  files(
    'capabilities.c',
    'command.c',
    'dct.c',
    'indirect_key.c',
    'qp.c',
    'queues.c',
    'work.c',
  ),
  link_with: debug,
  kwargs: layer,
)
