# Each test_NAME.c, and the layers that it needs.
unit_tests = {
  'cm': [mad],
  'cm_mad': [wire],
  'connectx_frames': [wire],
  'icrc': [wire],
  'intervals': [base],
  'pacing': [hca],
  'packet': [wire],
  'ring': [link],
  'spill': [link],
  'timers': [base],
  'udp': [link],
}
# These start threads or a fabric, which an emulator of another CPU cannot be relied on for.
if get_option('products')
  unit_tests += {'favoured_lock': [base], 'shards': [adapter], 'unix_socket': [base]}
endif

connectx5_guest = files('../fuzz/connectx5_driver.c', '../fuzz/connectx5_guest.c')
test(
  'connectx5',
  executable(
    'test_connectx5',
    files('../fuzz/connectx5.c', '../fuzz/fuzz.c', '../fuzz/seeds_only.c') + connectx5_guest,
    include_directories: src,
    link_with: card,
  ),
)

cmocka = dependency('cmocka', required: get_option('test_libraries'), disabler: true)
test_data = '-DTEST_DATA="@0@"'.format(meson.project_source_root() / 'tests/data')
foreach name, layers : unit_tests
  program = executable(
    'test_' + name,
    'test_@0@.c'.format(name),
    c_args: test_data,
    dependencies: cmocka,
    include_directories: src,
    link_with: layers,
  )
  test(name, program, timeout: 300)
endforeach
