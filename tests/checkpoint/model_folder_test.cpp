#include "checkpoint/model_folder.hpp"

#include "checkpoint/export.hpp"
#include "checkpoint/run_folder.hpp"
#include "tests/checkpoint/saved_runs.hpp"

using namespace zt;
using namespace zt::test;

namespace {

/// A 2 x 3 tensor of the made-up values of "same" for each name.
void write_weights(const fs::path& path, const Names& names, DType dtype = DType::f32) {
  std::vector<StoredTensor> tensors;
  for (const std::string& name : names) tensors.push_back({name, stored_name_of(dtype), {2, 3}});
  std::string values(6 * size_of(dtype), '\0');
  convert_on_host(made_up("same", weights_kind, {0, 6}, 0).data(), DType::f32, {values.data(), dtype, 6});
  std::string content = lay_out_safetensors(tensors);
  for (std::size_t i = 0; i < names.size(); ++i) content += values;
  write_durably(path, content);
}

std::string problems_with(const fs::path& folder, const Names& wanted, const ModelConfig& model = {}) {
  const FileNames names{
      "transformer.", "model.embed_tokens.weight", {".attn.bias", ".attn.masked_bias", "inv_freq"}, {"n_layer"}};
  Parameters parameters;
  for (const std::string& name : wanted) parameters.add(parameter(name, {2, 3}));
  Problems problems;
  ModelFolder(folder, names).check(parameters, model, problems);
  std::string text;
  for (const std::string& line : problems.lines()) text += line + "\n";
  return text;
}

}  // namespace

TEST_CASE("weights of any float dtype are read from the files that an index lists") {
  Scratch scratch;
  write_weights(scratch / "one.safetensors", {"a"}, DType::bf16);
  write_weights(scratch / "two.safetensors", {"b"}, DType::f16);
  write_weights(scratch / "consolidated.safetensors", {"a", "b"});
  scratch.write("model.safetensors.index.json", R"({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})");
  const ModelFolder folder(scratch.path());
  for (const char* name : {"a", "b"})
    CHECK(read_floats(folder, name, {1, 5}) == made_up("same", weights_kind, {1, 5}, 0));
  CHECK_FALSE(folder.holds("a", "first_moment"));
  fs::remove(scratch / "two.safetensors");
  CHECK_THROWS_WITH(ModelFolder(scratch.path()), ContainsSubstring("two.safetensors, which is missing"));
  scratch.write("model.safetensors.index.json", R"({"weight_map": {"a": "../one.safetensors"}})");
  CHECK_THROWS_WITH(ModelFolder(scratch.path()), ContainsSubstring("in this folder"));
}

TEST_CASE("missing, mis-shaped and unexpected tensors are named together") {
  const Scratch scratch;
  write_weights(scratch / "model.safetensors", {"wide", "spare"});
  Problems problems;
  ModelFolder(scratch.path())
      .check({parameter("wide", {3, 2}), parameter("gone", {1}), parameter("q.lora_A.weight", {1})}, {}, problems);
  CHECK(problems.lines().size() == 3);
  CHECK_THROWS_WITH(problems.raise_if_any(), ContainsSubstring("wide has shape [2, 3], and the model needs [3, 2]") &&
                                                 ContainsSubstring("gone is missing") &&
                                                 ContainsSubstring("spare has no place"));
}

TEST_CASE("the base prefix and stale buffers do not matter, and spare blocks only if the depth is not inline") {
  const Scratch scratch;
  write_weights(scratch / "model.safetensors", {"h.0.attn.c_attn.bias", "h.0.attn.bias", "h.0.attn.masked_bias",
                                                "h.1.attn.c_attn.bias", "rotary_emb.inv_freq"});
  CHECK(
      problems_with(scratch.path(), {"transformer.h.0.attn.c_attn.bias", "transformer.h.1.attn.c_attn.bias"}).empty());
  CHECK_THAT(problems_with(scratch.path(), {"transformer.h.0.attn.c_attn.bias"}),
             ContainsSubstring("h.1.attn.c_attn.bias"));
  CHECK(problems_with(scratch.path(), {"transformer.h.0.attn.c_attn.bias"}, {.keys = {{"n_layer", "1"}}}).empty());
}

TEST_CASE("a tied tensor may be stored under either name, or both if they agree") {
  const Scratch scratch;
  const fs::path file = scratch / "model.safetensors";
  const std::string embedding = "model.embed_tokens.weight";
  for (const Names& stored : {Names{embedding}, Names{"lm_head.weight"}, Names{embedding, "lm_head.weight"}}) {
    write_weights(file, stored);
    CHECK(problems_with(scratch.path(), {embedding}).empty());
    CHECK(problems_with(scratch.path(), {embedding, "lm_head.weight"}).empty() == (stored.size() == 2));
  }
  flip_byte(file, static_cast<std::int64_t>(fs::file_size(file)) - 1);
  CHECK_THAT(problems_with(scratch.path(), {embedding}), ContainsSubstring("tie_word_embeddings"));
}

TEST_CASE("pickles, LFS pointers and cut files are refused by name") {
  Scratch scratch;
  scratch.write("pytorch_model.bin", "PK");
  CHECK_THROWS_WITH(ModelFolder(scratch.path()),
                    ContainsSubstring("pytorch_model.bin: pickled") && ContainsSubstring("save_pretrained"));
  const fs::path file = scratch.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  CHECK_THROWS_WITH(ModelFolder(scratch.path()), ContainsSubstring("git lfs pull"));
  write_weights(file, {"a"});
  fs::resize_file(file, fs::file_size(file) - 1);
  CHECK_THROWS_WITH(ModelFolder(scratch.path()), ContainsSubstring("model.safetensors: not a whole"));
}

TEST_CASE("an export holds the checkpoint's weights in the chosen dtype, in several files above the limit") {
  const Scratch scratch;
  const Checkpoint saved = SavingJob{scratch / "run", 3}.save(2);
  export_model(saved, scratch / "a/model/", {.dtype = DType::bf16, .file_limit_bytes = 160});
  const fs::path folder = scratch / "a/model";
  CHECK(read_safetensors_index(folder / "model.safetensors.index.json").size() == 2);
  CHECK(read_safetensors_header(folder / "model-00002-of-00002.safetensors").at(0).dtype == "BF16");
  CHECK(read_floats(ModelFolder(folder), "matrix.weight", {0, 77}) == read_floats(saved, "matrix.weight", {0, 77}));
  CHECK_THAT(content_of(folder / "config.json"), ContainsSubstring(R"("dtype": "bfloat16")"));
  CHECK_THAT(content_of(folder / "generation_config.json"), ContainsSubstring("2") && !ContainsSubstring("999"));
  CHECK_THROWS_WITH(export_model(saved, folder, {}), ContainsSubstring("not an empty folder"));

  fs::resize_file(saved.folder() / shard_file_name(2), 10);
  CHECK_THROWS(export_model(saved, scratch / "a/failed", {}));
  CHECK(names_in(scratch / "a") == Names{"model"});
}

TEST_CASE("LoRA factors are merged into a weight of either orientation") {
  for (const bool gpt2 : {false, true}) {
    const Scratch scratch;
    const std::int64_t in = 5;
    const std::int64_t out = 3;
    SavingJob job{scratch.path(), 2};
    job.parameters = {parameter("q.weight", {gpt2 ? in : out, gpt2 ? out : in}, false),
                      parameter("q.lora_A.weight", {2, in}), parameter("q.lora_B.weight", {out, 2})};
    job.run.lora = LoraConfig{2, 3, {"q"}};
    const Checkpoint saved = job.save(1);
    export_final(scratch.path(), 1, {.transposed = gpt2});
    std::vector<float> expected = read_floats(saved, "q.weight", {0, 15});
    const std::vector<float> a = read_floats(saved, "q.lora_A.weight", {0, 10});
    const std::vector<float> b = read_floats(saved, "q.lora_B.weight", {0, 6});
    for (std::int64_t o = 0; o < out; ++o) {
      for (std::int64_t i = 0; i < in; ++i) {
        expected[gpt2 ? (i * out) + o : (o * in) + i] += 1.5F * ((b[2 * o] * a[i]) + (b[(2 * o) + 1] * a[in + i]));
      }
    }
    CHECK(read_floats(ModelFolder(scratch / "final"), "q.weight", {0, 15}) == expected);
    CHECK(read_safetensors_header(scratch / "final/model.safetensors").size() == 1);
    CHECK(read_safetensors_header(scratch / "adapter/adapter_model.safetensors").at(0).name ==
          "base_model.model.q.lora_A.weight");
    CHECK(final_is_current(scratch.path(), 1, DType::f32));
    fs::remove_all(scratch / "adapter");
    CHECK_FALSE(final_is_current(scratch.path(), 1, DType::f32));
  }
}

TEST_CASE("final/ is replaced whole, keeps the tokenizer after its source has gone, and loses no file of the user's") {
  Scratch scratch;
  const fs::path run = scratch / "run";
  SavingJob job{run};
  job.run.tokenizer = job.run.model_folder = scratch.write("base/tokenizer.json", "{}").parent_path().string();
  scratch.write("base/chat_template.jinja", "template");
  scratch.write("base/generation_config.json", R"({"top_k": 5})");
  Config config;
  config.run.output_dir = run;
  RunFolder(config, false, {}).begin(job.run);
  fs::remove_all(scratch / "base");

  for (const int step : {1, 2, 3}) {
    const Checkpoint saved = job.save(step);
    CHECK_FALSE(final_is_current(run, step, DType::f32));
    if (step == 3) scratch.write("run/final/README.md", "mine");
    export_final(run, step, {});
    CHECK(final_is_current(run, step, DType::f32));
    CHECK(read_floats(ModelFolder(run / "final"), "tiny.bias", {0, 2}) == read_floats(saved, "tiny.bias", {0, 2}));
  }
  CHECK_FALSE(final_is_current(run, 3, DType::bf16));
  CHECK(content_of(run / "final/chat_template.jinja") == "template");
  CHECK(content_of(run / "final/generation_config.json") == R"({"top_k": 5})");
  CHECK(content_of(run / "final-earlier/README.md") == "mine");
  CHECK(names_in(run) == Names{".zerotrain", "checkpoints", "config.toml", "final", "final-earlier", "logs"});
}
