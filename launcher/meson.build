launcher_sources = files('commands.cpp')
foreach name : ['completion', 'data', 'doctor', 'dry_run', 'eval', 'export', 'generate', 'import_deepspeed', 'init', 'plan', 'reference', 'tokenize', 'train']
  launcher_sources += files('commands' / name + '.cpp')
endforeach
configure_file(
  input: 'commands/sample_text.hpp.in',
  output: 'sample_text.hpp',
  configuration: {'TEXT': fs.read('../configs/corpus/harbour.txt')},
)
subdir('process')
