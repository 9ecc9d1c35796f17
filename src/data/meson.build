# The mutation tests build these two lists again, with sanitizers.
data_cold_parser_sources = files(
  'jinja/builtins.cpp',
  'jinja/methods.cpp',
  'jinja/operators.cpp',
  'jinja/parse.cpp',
  'tokenizer/parse.cpp',
)
data_hot_parser_sources = files(
  'files/shard.cpp',
  'jinja/printing.cpp',
  'jinja/render.cpp',
  'jinja/value.cpp',
  'tokenizer/bpe.cpp',
  'tokenizer/encoder.cpp',
  'tokenizer/pattern.cpp',
  'tokenizer/unicode.cpp',
)
data_hot_sources = files(
  'examples.cpp',
  'files/chunker.cpp',
  'files/record_reader.cpp',
  'files/shard_writer.cpp',
  'order.cpp',
  'packing.cpp',
  'rows.cpp',
)
data_cold_sources = files(
  'cache.cpp',
  'chat/answers.cpp',
  'chat/chat_template.cpp',
  'chat/format.cpp',
  'chat/template_input.cpp',
  'corpus.cpp',
  'dataset.cpp',
  'files/byte_reader.cpp',
  'files/held_file.cpp',
  'files/inputs.cpp',
  'findings.cpp',
  'holdout.cpp',
  'preview.cpp',
  'records/columns.cpp',
  'records/fields.cpp',
  'records/record.cpp',
  'records/turns.cpp',
  'source.cpp',
  'tokenizer.cpp',
)

data_uses = [config_dep, pcre2_dep, utf8proc_dep, xxhash_dep, zlib_dep, zstd_dep, dependency('dl')]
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

tables = []
if parquet_dep.found()
  tables = shared_module(
    'zerotrain_tables',
    files('tables/columnar.cpp', 'tables/delimited.cpp'),
    dependencies: [data_dep, parquet_dep],
    # No source reads this. Without it, ccache gives a toolchain the objects that another compiled for another Arrow.
    cpp_args: '-DZT_ARROW_VERSION=' + parquet_dep.version(),
    override_options: cold_code,
    install: true,
    install_dir: 'lib/zerotrain',
    install_rpath: '$ORIGIN:' + parquet_dep.get_variable('libdir'),
  )
endif
