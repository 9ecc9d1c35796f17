graph_sources = files(
  'builder.cpp',
  'compile.cpp',
  'costs.cpp',
  'formats.cpp',
  'fusion.cpp',
  'gpu_attention.cpp',
  'gradients.cpp',
  'graph.cpp',
  'lora.cpp',
  'model.cpp',
  'parameter.cpp',
  'phases.cpp',
  'placing.cpp',
  'preference.cpp',
  'rotation.cpp',
  'spreading.cpp',
)

graph_uses = [support_dep]
graph_dep = declare_dependency(
  link_with: static_library('graph', graph_sources, dependencies: graph_uses, override_options: cold_code),
  dependencies: graph_uses,
)
