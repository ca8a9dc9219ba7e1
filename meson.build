project(
  'softhca',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'],
)

add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wstrict-prototypes', language: 'c')
src = include_directories('src')

# Each layer is a static library that links only the layers that it may use.
layer = {'include_directories': src, 'pic': true, 'gnu_symbol_visibility': 'hidden'}
subdir('src/base')
subdir('src/wire')
subdir('src/hca')
subdir('src/cm')
subdir('src/link')
subdir('tests/unit')
