kernel_names = []
foreach line : fs.read('ops/all.hpp').split('\n')
  if line.startswith('#include "kernels/ops/')
    kernel_names += fs.stem(line.split('"')[1])
  endif
endforeach

subdir('cpu')
subdir('cuda')
