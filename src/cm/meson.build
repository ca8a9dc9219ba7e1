cm = static_library(
  'cm',
  files('calls.c', 'connection.c', 'receive.c'),
  link_with: wire,
  kwargs: layer,
)
