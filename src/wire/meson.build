# Linked statically, so that the preloaded library needs only libc. Its symbols are hidden.
libdeflate = meson.get_compiler('c').find_library('deflate', static: true)

wire = static_library(
  'wire',
  files(
    'address.c',
    'crc.c',
    'frame.c',
    'icrc.c',
    'mad.c',
    'packet.c',
  ),
  dependencies: libdeflate,
  link_with: base,
  kwargs: layer,
)
