unit_tests += {'comm': {'sources': files('collectives_test.cpp', 'session_test.cpp'), 'dependencies': [hostile_dep, comm_dep]}}
