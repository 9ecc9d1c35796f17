unit_tests += {
  'report': {'sources': files('layouts/search_test.cpp', 'progress/progress_test.cpp'), 'dependencies': [report_dep, models_dep]},
}
