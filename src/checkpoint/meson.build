# The parsers of outside files, which the fuzz test compiles again under sanitizers.
checkpoint_parser_sources = files('folder_tensors.cpp', 'manifest.cpp', 'safetensors.cpp')
checkpoint_sources = checkpoint_parser_sources + files(
  'adapter.cpp',
  'adapter_layout.cpp',
  'background.cpp',
  'carried.cpp',
  'checkpoint.cpp',
  'export.cpp',
  'export_record.cpp',
  'finite.cpp',
  'hub/download.cpp',
  'hub/hub.cpp',
  'hub/settings.cpp',
  'low_rank.cpp',
  'model_files.cpp',
  'model_folder.cpp',
  'run_folder.cpp',
  'saver.cpp',
  'shard_image.cpp',
  'starting_weights.cpp',
)

checkpoint_uses = [plan_dep, xxhash_dep]
if download_deps[0].found() and download_deps[1].found()
  checkpoint_sources += files('hub/http.cpp')
  checkpoint_uses += download_deps
else
  checkpoint_sources += files('hub/no_http.cpp')
endif
checkpoint_dep = declare_dependency(
  link_with: static_library(
    'checkpoint',
    checkpoint_sources,
    dependencies: checkpoint_uses,
    cpp_args: '-fopenmp-simd',  # For the loops over whole tensors.
    override_options: cold_code,
  ),
  dependencies: checkpoint_uses,
)
