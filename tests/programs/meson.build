# Programs that the pytest suites run: each NAME.c, and the stock libraries that it links to.
test_programs = {
  'refuse_direct_copy': [],
}

foreach name, libraries : test_programs
  executable(name, name + '.c', dependencies: libraries, include_directories: src)
endforeach

# Open MPI is needed only by the tests that run this.
mpi = dependency('ompi-c', required: false, include_type: 'system')
if mpi.found()
  executable('mpi_collectives', 'mpi_collectives.c', dependencies: mpi)
endif
