base = static_library(
  'base',
  files('log.c', 'settings.c', 'timers.c'),
  kwargs: layer,
)
