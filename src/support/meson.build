support_uses = [
  fmt_dep,
  spdlog_dep,
  json_dep,
  threads_dep,
  utf8proc_dep,
  declare_dependency(include_directories: includes),
]
support_dep = declare_dependency(
  link_with: static_library(
    'support',
    files(
      'dtype.cpp',
      'error.cpp',
      'file_stamp.cpp',
      'files.cpp',
      'folders.cpp',
      'json.cpp',
      'log.cpp',
      'machine.cpp',
      'nf4.cpp',
      'printable.cpp',
      'progress_line.cpp',
      'random.cpp',
      'text.cpp',
      'unfinished.cpp',
      'window.cpp',
      'wording.cpp',
      'wrap.cpp',
    ),
    dependencies: support_uses,
  ),
  dependencies: support_uses,
)
