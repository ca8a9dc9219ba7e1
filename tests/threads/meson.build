executable('races', 'races.c', dependencies: [ibverbs, rdmacm, threads])
