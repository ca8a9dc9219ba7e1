debug = static_library(
  'debug',
  files(
    'capture.c',
    'explain.c',
    'fault_rules.c',
    'injector.c',
  ),
  link_with: [hca, port],
  kwargs: layer,
)
