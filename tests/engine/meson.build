unit_tests += {
  'engine': {
    'sources': files('hostile_test.cpp', 'parallel_test.cpp', 'runners/gradient_rules_test.cpp', 'segments_test.cpp', 'training_test.cpp'),
    'dependencies': [hostile_dep, engine_dep],
  },
}
