# GCC's own reader of debugging information. Without it, findings give FILE+OFFSET.
libbacktrace = cc.find_library('backtrace', has_headers: 'backtrace.h', static: true, required: false)

debug = static_library(
  'debug',
  files(
    'capture.c',
    'explain.c',
    'fault_rules.c',
    'findings.c',
    'injector.c',
    'lines.c',
    'schedule.c',
    'sites.c',
    'suppressions.c',
    'symbols.c',
    'tripwires.c',
  ),
  c_args: libbacktrace.found() ? '-DHAS_LIBBACKTRACE' : [],
  dependencies: libbacktrace,
  link_with: [hca, port],
  kwargs: layer,
)
