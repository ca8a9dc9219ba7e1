# GCC's own reader of debugging information. Without it, findings give FILE+OFFSET.
libbacktrace = cc.find_library('backtrace', static: true, required: false)
if not cc.check_header('backtrace.h')
  libbacktrace = dependency('', required: false)
endif

debug = static_library(
  'debug',
  files(
    'capture.c',
    'change.c',
    'explain.c',
    'fault_rules.c',
    'findings.c',
    'injector.c',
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
