engine_sources += files('forward_pass.cpp', 'generate.cpp', 'sampling.cpp')
