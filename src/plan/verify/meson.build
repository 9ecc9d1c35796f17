plan_sources += files('layout_rules.cpp', 'order_rules.cpp', 'program_rules.cpp', 'unit_rules.cpp', 'verify.cpp')
