engine_core_sources += files('device_choice.cpp')
if with_cuda
  engine_sources += files('attention_routes.cpp', 'cuda_device.cpp', 'destinations.cpp', 'gpu_kernels.cpp', 'host_link.cpp', 'staging.cpp')
  engine_libtorch_uses += [cuda_kernels_dep, torch_cuda_dep]
else
  engine_sources += files('no_cuda.cpp')
endif
