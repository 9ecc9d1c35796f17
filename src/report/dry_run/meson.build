report_sources += files('report.cpp', 'trace.cpp')
