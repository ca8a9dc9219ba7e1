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
  'races': [ibverbs],
  'raw_cases': [ibverbs],
  'rdma_cm_cases': [ibverbs, rdmacm],
  'rdma_cm_descriptor': [rdmacm, threads],
  'rdma_cm_first_calls': [rdmacm, threads],
  'queue_cases': [ibverbs],
  'net_peer': [ibverbs, threads],
  'read_with_events': [ibverbs],
  'refuse_direct_copy': [],
  'unjoined_group': [ibverbs],
  'unplugged': [ibverbs, rdmacm],
  'zero_copy_cases': [ibverbs, threads],
}

# These reach into glibc's allocator.
if cc.has_function('__libc_malloc')
  test_programs += {'shortage': [ibverbs, rdmacm]}
endif

libmlx5 = dependency('libmlx5', required: get_option('test_libraries'))
if libmlx5.found()
  foreach name : ['dc_cases', 'devx_cases', 'mlx5_cases']
    test_programs += {name: [ibverbs, libmlx5]}
  endforeach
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
foreach name : ['fork_client', 'pinned_cases', 'races']
  executable(
    name + '_asan',
    name + '.c',
    c_args: '-fsanitize=address',
    dependencies: [asan, ibverbs, threads],
    link_args: '-fsanitize=address',
  )
endforeach

tsan = cc.find_library('tsan', required: get_option('test_libraries'), disabler: true)
foreach name : get_option('b_sanitize') == 'none' ? ['pinned_cases', 'races'] : []
  executable(
    name + '_tsan',
    name + '.c',
    c_args: '-fsanitize=thread',
    dependencies: [tsan, ibverbs, threads],
    link_args: '-fsanitize=thread',
  )
endforeach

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

gallery = meson.project_source_root() / 'examples/gallery'
gallery_pair = static_library('gallery_pair', gallery / 'pair.c', dependencies: ibverbs)
foreach name : [
  'fence_on_the_read',
  'flag_on_another_qp',
  'last_word',
  'late_head_update',
  'local_shortcut',
  'never_armed',
  'one_batch_per_event',
  'one_send_buffer',
  'poll_then_arm',
  'read_after_timeout',
  'read_then_write',
  'receive_after_accept',
  'reply_before_completion',
  'reply_buffers',
  'stale_source',
  'stale_target',
  'success_before_write',
  'timeout_without_flush',
  'two_cqs',
]
  executable(name, gallery / name + '.c', dependencies: ibverbs, link_with: gallery_pair)
endforeach
