# rattler-build reads this beside recipe.yaml. Build for GPUs with --variant device=cuda,
# and for drivers before 580 also with --variant cuda=12.9.
device:
  - cpu
cuda:
  - "13.0"
cxx_compiler:
  - gxx
cxx_compiler_version:
  - "14"
c_stdlib:
  - sysroot
c_stdlib_version:
  - "2.28"
