base = static_library(
  'base',
  files(
    'descriptor.c',
    'errno_names.c',
    'favoured_lock.c',
    'file_growth.c',
    'fork.c',
    'intervals.c',
    'lock.c',
    'log.c',
    'settings.c',
    'timers.c',
  ),
  dependencies: dependency('threads'),
  kwargs: layer,
)
