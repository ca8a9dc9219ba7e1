# Linked statically, so that the preloaded library needs only libc. RHEL has only the shared one.
libdeflate = cc.find_library('deflate', static: true, required: false)
if not libdeflate.found()
  libdeflate = cc.find_library('deflate')
endif

wire = static_library(
  'wire',
  files(
    'address.c',
    'crc.c',
    'fields.c',
    'frame.c',
    'icrc.c',
    'lrh.c',
    'mad.c',
    'mad_header.c',
    'mlx5/completion.c',
    'mlx5/send_entry.c',
    'mlx5/vector.c',
    'neighbour.c',
    'packet.c',
    'rmpp.c',
    'sa.c',
    'smp.c',
  ),
  dependencies: libdeflate,
  link_with: base,
  kwargs: layer,
)
