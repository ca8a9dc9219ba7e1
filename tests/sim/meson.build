sim = executable(
  'sim',
  files('buffers.c', 'handshakes.c', 'main.c', 'model.c', 'network.c', 'node.c', 'transfers.c'),
  include_directories: src,
  link_with: mad,
)
test('sim', sim, args: ['1', '30000'], timeout: 300)
