fuzz_shared = files('driver.c', 'guest.c', 'lone_adapter.c', 'mutator.c')
fuzz_targets = [
  'bridge',
  'cm',
  'connectx5',
  'devx',
  'fault_rules',
  'firmware',
  'frames',
  'infiniband',
  'line_files',
  'management',
  'mlx5_entries',
  'netlink',
  'packets',
  'rdma_cm',
  'vfio_user',
  'wqes',
]

# Without libFuzzer the targets are only compiled, so that the compiler and clang-tidy see them.
# A unit test has fuzz.c and connectx5.c.
if not get_option('fuzz')
  foreach name : fuzz_targets
    fuzz_shared += name == 'connectx5' ? [] : files(name + '.c')
  endforeach
  static_library(
    'fuzz',
    fuzz_shared,
    dependencies: verbs_headers,
    include_directories: src,
    override_options: 'optimization=0',
  )
  subdir_done()
endif

# Only the product's branches guide the search.
harness = {'c_args': '-fno-sanitize=fuzzer-no-link', 'include_directories': src}
fuzz_library = static_library('fuzz', 'fuzz.c', fuzz_shared, kwargs: harness)
devices = static_library(
  'devices',
  netlink_sources + verbs_rdma_cm_sources + verbs_umad_sources,
  c_args: verbs_arguments,
  kwargs: layer,
)
verbs = static_library('verbs', verbs_sources, c_args: verbs_arguments, kwargs: layer)

fuzzers = []
foreach name : fuzz_targets
  # The verbs wait for their own thread, which needs the real clock.
  uses_verbs = name == 'devx'
  fuzzers += executable(
    name,
    name + '.c',
    name == 'connectx5' ? connectx5_guest : [],
    link_args: [
      '-fsanitize=fuzzer',
      '-no-pie', # Clang 14's AddressSanitizer cannot cope with every address that a PIE may get
      '-Wl,--undefined=LLVMFuzzerCustomMutator',
      uses_verbs ? [] : '-Wl,--wrap=clock_now',
    ],
    link_with: [fuzz_library, uses_verbs ? verbs : devices, card],
    kwargs: harness,
  )
endforeach
alias_target('fuzzers', fuzzers)
