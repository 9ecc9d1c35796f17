engine_core_sources += files('job_check.cpp', 'kernel_trial.cpp', 'measurement.cpp', 'probes.cpp', 'small_job.cpp')
engine_sources += files('examination.cpp', 'kernel_check.cpp')
