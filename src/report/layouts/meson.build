report_sources += files('candidate.cpp', 'listing.cpp', 'search.cpp', 'sketch.cpp', 'space.cpp')
