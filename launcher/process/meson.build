# Apart from main, so that the unit tests can link them too.
launcher_process = static_library(
  'launcher_process',
  files(
    'children.cpp',
    'command_line.cpp',
    'help.cpp',
    'launch.cpp',
    'launch_flags.cpp',
    'launcher.cpp',
    'meeting.cpp',
    'rank.cpp',
    'schedulers.cpp',
  ),
  dependencies: [engine_dep, cli11_dep],
  # None of it runs more than once, and CLI11 takes twice as long to compile when optimised.
  override_options: ['optimization=0'],
)
launcher_process_dep = declare_dependency(link_with: launcher_process, dependencies: engine_dep)
launcher_sources += files('main.cpp', 'signals.cpp')
