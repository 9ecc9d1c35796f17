# The mutation tests build these two lists again, with sanitizers.
data_cold_parser_sources = files('chat/jinja_parse.cpp', 'chat/jinja_render.cpp', 'chat/jinja_values.cpp', 'tokenizer/parse.cpp')
data_hot_parser_sources = files(
  'files/shard.cpp',
  'tokenizer/bpe.cpp',
  'tokenizer/encoder.cpp',
  'tokenizer/pattern.cpp',
  'tokenizer/unicode.cpp',
)
data_hot_sources = files('corpus.cpp', 'files/chunker.cpp', 'files/shard_writer.cpp', 'order.cpp', 'packing.cpp', 'rows.cpp')
data_cold_sources = files(
  'cache.cpp',
  'chat/format.cpp',
  'dataset.cpp',
  'files/byte_reader.cpp',
  'files/held_file.cpp',
  'files/inputs.cpp',
  'files/records.cpp',
  'preview.cpp',
  'source.cpp',
  'tokenizer.cpp',
)

data_uses = [config_dep, pcre2_dep, utf8proc_dep, xxhash_dep, zlib_dep, zstd_dep]
data_cold = static_library(
  'data_cold',
  data_cold_parser_sources + data_cold_sources,
  dependencies: data_uses,
  override_options: cold_code,
)
data_dep = declare_dependency(
  link_with: static_library('data', data_hot_parser_sources + data_hot_sources, link_whole: data_cold, dependencies: data_uses),
  dependencies: data_uses,
)
