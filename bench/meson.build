executable('baseline', 'baseline.c')
foreach name : ['growth', 'patterns', 'threads']
  executable(
    name,
    [name + '.c', measuring_sources],
    dependencies: [ibverbs, libm, threads],
    include_directories: src,
    link_with: base,
  )
endforeach
executable('udp_peer', 'udp_peer.c', include_directories: src)
executable('rounds', 'rounds.c', dependencies: ibverbs)
if mpi.found()
  executable('allreduce', 'allreduce.c', dependencies: mpi)
endif
