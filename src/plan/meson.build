plan_sources = files(
  'arena.cpp',
  'assemble.cpp',
  'gradients.cpp',
  'instruction.cpp',
  'layout.cpp',
  'matrices.cpp',
  'mesh.cpp',
  'muon.cpp',
  'offload.cpp',
  'partition.cpp',
  'pipeline.cpp',
  'plan.cpp',
  'predict.cpp',
  'schedule.cpp',
  'sharding.cpp',
  'time/simulator.cpp',
  'time/speeds.cpp',
  'traffic.cpp',
  'weights.cpp',
)
subdir('verify')
plan_uses = [graph_dep, config_dep]
plan_dep = declare_dependency(
  link_with: static_library('plan', plan_sources, dependencies: plan_uses, override_options: cold_code),
  dependencies: plan_uses,
)
