report_sources = files()
subdir('dry_run')
subdir('layouts')
subdir('progress')
report_uses = [plan_dep]
report_dep = declare_dependency(
  link_with: static_library('report', report_sources, dependencies: report_uses, override_options: cold_code),
  dependencies: report_uses,
)
