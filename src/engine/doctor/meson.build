engine_core_sources += files('job_check.cpp', 'small_job.cpp')
engine_sources += files('examination.cpp')
