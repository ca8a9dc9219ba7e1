base = static_library(
  'base',
  files(
    'descriptor.c',
    'favoured_lock.c',
    'file_growth.c',
    'lock.c',
    'log.c',
    'settings.c',
    'timers.c',
  ),
  kwargs: layer,
)
