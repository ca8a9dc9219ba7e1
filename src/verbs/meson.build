verbs_sources = files(
  'ah.c',
  'async.c',
  'buffer.c',
  'channel.c',
  'cq.c',
  'cq_extended.c',
  'device.c',
  'device_memory.c',
  'domain.c',
  'face.c',
  'faults.c',
  'kernel_abi.c',
  'memory.c',
  'memory_buffer.c',
  'names.c',
  'pages.c',
  'paths.c',
  'qp.c',
  'qp_attributes.c',
  'qp_request.c',
  'query.c',
  'rdma_cm.c',
  'rdma_cm_answers.c',
  'rdma_cm_commands.c',
  'receive.c',
  'refusals.c',
  'send.c',
  'send_batch.c',
  'srq.c',
  'tree.c',
  'view.c',
  'view_counters.c',
  'xrcd.c',
)
verbs_arguments = [
  '-DSOFTHCA_VERSION="@0@"'.format(meson.project_version()),
  # libc declares paths non-null, yet programs pass NULL to probe for a system call.
  '-fno-delete-null-pointer-checks',
]
verbs_exports = meson.current_source_dir() / 'exports.map'

# It must end in a tail call, which any instrumentation would prevent.
verbs_dlopen = static_library(
  'dlopen',
  'dlopen.c',
  c_args: [
    '-O2',
    '-foptimize-sibling-calls',
    '-fno-sanitize=all',
    '-fno-stack-protector',
    '-fno-profile-arcs',
    '-fno-lto',
  ],
  kwargs: layer,
)
