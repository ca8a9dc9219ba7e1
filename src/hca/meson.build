hca = static_library(
  'hca',
  files(
    'completer.c',
    'direct.c',
    'finding.c',
    'hca.c',
    'keys.c',
    'memory.c',
    'pacing.c',
    'qp.c',
    'replies.c',
    'requester.c',
    'responder.c',
    'states.c',
  ),
  link_with: wire,
  kwargs: layer,
)
