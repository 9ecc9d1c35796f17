models_sources = files(
  'decoder.cpp',
  'families.cpp',
  'gpt2.cpp',
  'llama.cpp',
  'mistral.cpp',
  'models.cpp',
  'qwen2.cpp',
  'qwen3.cpp',
  'rotary.cpp',
  'settings.cpp',
  'shrink.cpp',
)

models_uses = [graph_dep, config_dep]
models_dep = declare_dependency(
  link_with: static_library('models', models_sources, dependencies: models_uses, override_options: cold_code),
  dependencies: models_uses,
)
