config_sources = files(
  'checks.cpp',
  'commented_toml.cpp',
  'datum.cpp',
  'datum_from_json.cpp',
  'datum_from_toml.cpp',
  'deepspeed/conversion.cpp',
  'deepspeed/import.cpp',
  'deepspeed/loose_json.cpp',
  'deepspeed/reasons.cpp',
  'field.cpp',
  'hardware.cpp',
  'load.cpp',
  'lr_schedule.cpp',
  'overrides.cpp',
  'reference.cpp',
  'resolved.cpp',
  'schema.cpp',
  'starter.cpp',
  'suggest.cpp',
)

hardware_texts = ''
foreach name : ['a100-40gb', 'a100-80gb', 'b200', 'cpu', 'h100', 'h100-96gb', 'h200', 'rtx4090']
  hardware_texts += '{"@0@", R"toml(@1@)toml"},'.format(name, fs.read('../../configs/hardware' / name + '.toml'))
endforeach
configure_file(input: 'hardware_texts.hpp.in', output: 'hardware_texts.hpp', configuration: {'TEXTS': hardware_texts})
config_uses = [support_dep]
config_dep = declare_dependency(
  link_with: static_library('config', config_sources, dependencies: config_uses, override_options: cold_code),
  dependencies: config_uses,
)
