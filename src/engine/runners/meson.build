engine_sources += files('compiled_runner.cpp', 'eager_runner.cpp', 'runners.cpp')
