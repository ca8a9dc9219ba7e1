# Programs that the pytest suites run: each NAME.c, and the stock libraries that it links to.
test_programs = {
  'life_cases': [ibverbs],
  'limits': [ibverbs],
  'mistakes': [ibverbs],
  'puppet': [ibverbs],
  'call_verbs': [ibverbs],
  'card_peer': [ibverbs],
  'close_everything': [ibverbs],
  'crash_rounds': [ibverbs],
  'delegation_cases': [ibverbs, cc.find_library('rt')],
  'device_cases': [ibverbs],
  'fork_client': [ibverbs],
  'path_cases': [ibverbs],
  'pinned_cases': [ibverbs],
  'process_cases': [ibverbs],
  'shard_cases': [ibverbs],
  'xrc_cases': [ibverbs],
  'rdma_cm_cases': [ibverbs, rdmacm],
  'rdma_cm_descriptor': [rdmacm, threads],
  'rdma_cm_first_calls': [rdmacm, threads],
  'queue_cases': [ibverbs],
  'net_peer': [ibverbs, threads],
  'read_with_events': [ibverbs],
  'refuse_direct_copy': [],
  'unjoined_group': [ibverbs],
  'zero_copy_cases': [ibverbs, threads],
}

# These reach into glibc's allocator.
if cc.has_function('__libc_malloc')
  test_programs += {'shortage': [ibverbs, rdmacm]}
endif

foreach name, libraries : test_programs
  executable(
    name,
    name + '.c',
    dependencies: libraries + [libdl, threads],
    include_directories: src,
    link_with: base,
  )
endforeach

mpi = dependency('ompi-c', required: get_option('test_libraries'), include_type: 'system')
if mpi.found()
  executable('mpi_collectives', 'mpi_collectives.c', dependencies: mpi)
  executable(
    'mpi_reused_blocks',
    'mpi_reused_blocks.c',
    dependencies: [mpi, libdl],
    include_directories: src,
  )
endif

executable(
  'dlopen_client',
  'dlopen_client.c',
  build_rpath: '$ORIGIN',
  dependencies: [verbs_headers, libdl],
  include_directories: src,
)
shared_module('plugin', 'plugin.c')
shared_module('count_allocations', 'count_allocations.c', dependencies: libdl)

asan = cc.find_library('asan', required: get_option('test_libraries'), disabler: true)
executable(
  'fork_client_asan',
  'fork_client.c',
  c_args: '-fsanitize=address',
  dependencies: [asan, ibverbs],
  link_args: '-fsanitize=address',
)

executable(
  'pinned_cases_asan',
  'pinned_cases.c',
  c_args: '-fsanitize=address',
  dependencies: [asan, ibverbs, threads],
  link_args: '-fsanitize=address',
)

tsan = cc.find_library('tsan', required: get_option('test_libraries'), disabler: true)
if get_option('b_sanitize') == 'none'
  executable(
    'pinned_cases_tsan',
    'pinned_cases.c',
    c_args: '-fsanitize=thread',
    dependencies: [tsan, ibverbs, threads],
    link_args: '-fsanitize=thread',
  )
endif

executable(
  'reconnect',
  meson.project_source_root() / 'examples/reconnect.c',
  dependencies: [ibverbs, rdmacm, threads],
)

executable(
  'replicas',
  meson.project_source_root() / 'examples/cluster/replicas.c',
  dependencies: [ibverbs, rdmacm],
)

# The tutorial's test compiles its own copy. This one is for `make lint`.
executable(
  'tutorial_messages',
  meson.project_source_root() / 'examples/tutorial/messages.c',
  dependencies: ibverbs,
)
