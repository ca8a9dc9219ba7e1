project(
  'softhca',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.56.0',
  default_options: [
    'c_std=gnu11',
    'warning_level=2',
    'optimization=3',
    'debug=true',
    'b_lto=true',
    'b_ndebug=true', # the library must not end somebody else's process; the checking builds may
  ],
)

cc = meson.get_compiler('c')

add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wstrict-prototypes', language: 'c')
# Older releases take a nested {0} for a mistake.
if cc.get_id() == 'gcc' and cc.version().version_compare('< 11')
  add_project_arguments('-Wno-missing-field-initializers', language: 'c')
endif
# Neighbouring fields are stored singly; loading them as one vector would wait for those stores.
add_project_arguments('-fno-tree-slp-vectorize', language: 'c')
# A small message passes through every layer, in many short functions: let them be inlined.
if get_option('b_lto')
  inlining = ['--param=max-inline-insns-auto=100', '--param=inline-unit-growth=200']
  add_project_arguments(cc.get_supported_arguments(inlining), language: 'c')
endif

if get_option('fuzz')
  add_project_arguments(
    '-fsanitize=fuzzer-no-link',
    '-fno-sanitize-recover=all',
    '-fno-sanitize-coverage=stack-depth', # it varies from run to run
    language: 'c',
  )
endif

if get_option('products')
  ibverbs = dependency('libibverbs', version: '>= 1.11.33')
  if not cc.has_header_symbol('infiniband/verbs.h', 'IBV_FORK_UNNEEDED', dependencies: ibverbs)
    add_project_arguments('-DRDMA_CORE_BEFORE_35', language: 'c')
  endif
endif

src = include_directories('src')

# Each layer is a static library that links only the layers that it may use.
layer = {'implicit_include_directories': false, 'include_directories': src, 'pic': true, 'gnu_symbol_visibility': 'hidden'}
subdir('src/base')
subdir('src/wire')
subdir('src/ethernet')
subdir('src/hca')
subdir('src/port')
subdir('src/memory')
subdir('src/fabric')
subdir('src/node')
subdir('src/link')
subdir('src/mad')
subdir('src/debug')
subdir('src/mlx5')
subdir('src/adapter')
subdir('src/card')

if not get_option('products')
  subdir('tests/unit')
  subdir('tests/sim')
  subdir_done()
endif

# Private directories: nothing links to the library, and only the command starts the helpers.
library_directory = get_option('libdir') / 'softhca'
helper_directory = get_option('libexecdir') / 'softhca'

rdmacm = dependency('librdmacm')
verbs_headers = ibverbs.partial_dependency(compile_args: true, includes: true)
jansson = dependency('jansson')
threads = dependency('threads')
libm = cc.find_library('m')
libdl = cc.find_library('dl') # a part of libc since glibc 2.34

# The products are declared here, so that they lie side by side in the build directory.
subdir('src/verbs')
subdir('src/preload')
shared_library(
  'softhca',
  verbs_sources + preload_sources,
  c_args: verbs_arguments,
  dependencies: [verbs_headers, libdl, threads],
  gnu_symbol_visibility: 'hidden',
  include_directories: src,
  link_args: [
    '-static-libgcc',
    '-Wl,--eh-frame-hdr', # without it, that unwinder aborts; musl-gcc leaves it out
    '-Wl,--exclude-libs=libdeflate.a,--exclude-libs=libbacktrace.a',
    '-Wl,--version-script=' + verbs_exports,
    '-Wl,-z,nodelete',
    '-Wl,-z,now',
  ],
  link_depends: verbs_exports,
  link_whole: preload_dlopen,
  link_with: adapter,
  install: true,
  install_dir: library_directory,
)

subdir('src/cli')
executable(
  'softhca',
  cli_sources,
  c_args: cli_arguments,
  dependencies: [jansson, libdl, threads],
  include_directories: src,
  link_with: card,
  install: true,
)

executable(
  'softhca-bench',
  bench_sources,
  dependencies: [ibverbs, jansson, libm],
  link_with: base,
  include_directories: src,
  install: true,
  install_dir: helper_directory,
)

subdir('src/conform')
executable(
  'softhca-conform',
  conform_sources,
  dependencies: [ibverbs, rdmacm, jansson, threads],
  include_directories: src,
  link_with: base,
  install: true,
  install_dir: helper_directory,
)

install_man('docs/softhca.1')
install_data(
  'src/cli/completions/softhca',
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
install_data('src/cli/completions/_softhca', install_dir: get_option('datadir') / 'zsh/site-functions')

if get_option('tests')
  subdir('tests/unit')
  subdir('tests/sim')
  subdir('tests/fuzz')
  subdir('tests/programs')
  subdir('tests/threads')
  subdir('bench')
endif
