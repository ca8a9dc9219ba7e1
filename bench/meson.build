executable('baseline', 'baseline.c')
executable(
  'growth',
  ['growth.c', measuring_sources],
  dependencies: [ibverbs, libm, threads],
  include_directories: src,
  link_with: base,
)
executable('udp_peer', 'udp_peer.c', include_directories: src)
executable('rounds', 'rounds.c', dependencies: ibverbs)
