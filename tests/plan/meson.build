unit_tests += {
  'plan': {
    'sources': files('random_jobs_test.cpp', 'schedule_test.cpp', 'time_test.cpp', 'verify/mutation_test.cpp', 'verify/unit_test.cpp', 'zero_test.cpp'),
    'dependencies': [plan_dep, models_dep],
  },
}
