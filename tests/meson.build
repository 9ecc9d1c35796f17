# Each folder's meson.build adds programs to `unit_tests`, as name: {sources, dependencies}, and may give `options`
# and `arguments` for the compiler. They are built without optimisation, which takes a third of the time.
unit_tests = {}
hostile_dep = declare_dependency(
  link_with: static_library('hostile', 'comm/hostile.cpp', dependencies: comm_dep, override_options: cold_code, build_by_default: false),
)
foreach folder : ['support', 'plan', 'report', 'checkpoint', 'kernels', 'cuda', 'comm', 'engine', 'fuzz']
  subdir(folder)
endforeach

test_programs = []
foreach name, program : unit_tests
  test_programs += executable(
    'test-' + name,
    program['sources'],
    dependencies: [catch2_dep, program['dependencies']],
    cpp_args: program.get('arguments', []),
    override_options: ['optimization=0'] + program.get('options', []),
    build_by_default: false,
  )
  test(name, test_programs[-1], workdir: meson.project_source_root(), timeout: 600)
endforeach
alias_target('unit-tests', test_programs)
