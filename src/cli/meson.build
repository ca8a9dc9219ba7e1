cli_sources = files(
  'counters.c',
  'doctor/machine.c',
  'doctor/main.c',
  'doctor/program.c',
  'enable.c',
  'explore/main.c',
  'explore/report.c',
  'explore/search.c',
  'explore/shrink.c',
  'explore/trial.c',
  'fault.c',
  'files.c',
  'findings.c',
  'helpers.c',
  'inspect.c',
  'machine.c',
  'main.c',
  'mirror.c',
  'nodes.c',
  'options.c',
  'pci.c',
  'preload.c',
  'process.c',
  'ps.c',
  'run.c',
  'sysfs.c',
  'top.c',
)

measuring_sources = files('bench/endpoint.c', 'bench/measure.c')
bench_sources = files('bench/main.c') + measuring_sources

# The command finds its files by paths from its own directory, so an installation can be moved.
steps_up = []
foreach part : get_option('bindir').split('/')
  steps_up += '..'
endforeach
to_prefix = get_option('bindir').startswith('/') ? get_option('prefix') : '/'.join(steps_up)

cli_arguments = [
  '-DSOFTHCA_VERSION="@0@"'.format(meson.project_version()),
  '-DLIBRARY_DIRECTORY="@0@"'.format(to_prefix / library_directory),
  '-DHELPER_DIRECTORY="@0@"'.format(to_prefix / helper_directory),
]
