# Programs that the pytest suites run: each NAME.c, and the stock libraries that it links to.
test_programs = {
  'refuse_direct_copy': [],
}

foreach name, libraries : test_programs
  executable(name, name + '.c', dependencies: libraries, include_directories: src)
endforeach
