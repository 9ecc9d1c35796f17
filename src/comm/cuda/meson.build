if with_cuda
  comm_libtorch_sources += files('nccl.cpp', 'nccl_calls.cpp', 'transfer_watch.cpp')
  comm_libtorch_uses += torch_cuda_dep
else
  comm_libtorch_sources += files('no_nccl.cpp')
endif
