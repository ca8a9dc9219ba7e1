mad = static_library(
  'mad',
  files(
    'cm_calls.c',
    'cm_connection.c',
    'cm_receive.c',
    'gsi.c',
    'sa_client.c',
  ),
  link_with: [hca, port],
  kwargs: layer,
)
