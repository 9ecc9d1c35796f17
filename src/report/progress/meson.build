report_sources += files('event_file.cpp', 'metrics_file.cpp', 'record_file.cpp', 'reporter.cpp', 'views.cpp')
