executable('races', 'races.c', dependencies: [ibverbs, rdmacm, threads])
executable(
  'shard_cases',
  '../programs/shard_cases.c',
  dependencies: [ibverbs, threads],
  include_directories: src,
)
