models_sources = files(
  'decoder.cpp',
  'deepseek_v3.cpp',
  'families.cpp',
  'gemma.cpp',
  'gemma3.cpp',
  'gemma4.cpp',
  'gpt2.cpp',
  'gpt_oss.cpp',
  'granite.cpp',
  'llama.cpp',
  'ministral3.cpp',
  'mistral.cpp',
  'mixtral.cpp',
  'models.cpp',
  'olmo3.cpp',
  'phi3.cpp',
  'qwen2.cpp',
  'qwen3.cpp',
  'qwen3_5.cpp',
  'qwen3_moe.cpp',
  'rotary.cpp',
  'routed.cpp',
  'settings.cpp',
  'shrink.cpp',
  'smollm3.cpp',
  'tuning.cpp',
)

models_uses = [graph_dep, config_dep]
models_dep = declare_dependency(
  link_with: static_library('models', models_sources, dependencies: models_uses, override_options: cold_code),
  dependencies: models_uses,
)
