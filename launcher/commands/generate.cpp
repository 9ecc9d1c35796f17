#include "engine/generation/generate.hpp"

#include <unistd.h>

#include <cstdio>

#include "launcher/command.hpp"
#include "support/error.hpp"
#include "support/printable.hpp"

namespace zt {
namespace {

GenerationRequest read_request(const Arguments& arguments) {
  GenerationRequest request{.model = arguments.text("model").value_or(""),
                            .prompt = arguments.text("--prompt").value_or(""),
                            .system = arguments.text("--system"),
                            .raw = arguments.has("--raw")};
  request.max_new_tokens = arguments.integer("--max-new-tokens").value_or(request.max_new_tokens);
  request.sampling = {.temperature = arguments.number("--temperature").value_or(0),
                      .top_p = arguments.number("--top-p").value_or(1),
                      .seed = static_cast<std::uint64_t>(arguments.integer("--seed").value_or(0))};
  if (arguments.text("--device") == "cpu") request.device = DeviceChoice::cpu;
  if (arguments.text("--device") == "cuda") request.device = DeviceChoice::cuda;
  for (const DType dtype : {DType::bf16, DType::f16}) {
    if (arguments.text("--dtype") == name_of(dtype)) request.dtype = dtype;
  }

  Problems problems;
  const Sampling& sampling = request.sampling;
  if (request.max_new_tokens < 1) problems.add("--max-new-tokens", "it must be at least 1");
  if (sampling.temperature < 0) problems.add("--temperature", "it must be 0, for the likeliest token, or more");
  if (sampling.top_p <= 0 || sampling.top_p > 1) problems.add("--top-p", "it must be above 0 and at most 1");
  for (const char* flag : {"--top-p", "--seed"}) {
    if (arguments.has(flag) && sampling.temperature == 0) {
      problems.add(flag, "it has no effect on greedy text; add a --temperature, such as 0.8");
    }
  }
  problems.raise_if_any();
  return request;
}

int run_generate(const Arguments& arguments) {
  // A terminal sees the text grow. Anything else gets it whole, since a later token can change how bytes decode.
  const bool streams = ::isatty(STDOUT_FILENO) != 0;
  std::size_t shown = 0;
  const auto show = [&](std::string_view text) {
    if (text.size() <= shown) return;
    fmt::print("{}", streams ? printable(text.substr(shown)) : text.substr(shown));
    std::ignore = std::fflush(stdout);
    shown = text.size();
  };
  const std::string text = generate(read_request(arguments), [&](const std::string& so_far) {
    constexpr std::string_view incomplete = "\xef\xbf\xbd";
    if (streams && !so_far.ends_with(incomplete)) show(so_far);
  });
  show(text);
  fmt::print("\n");
  return exit_finished;
}

}  // namespace

Command generate_command() {
  using Kind = Flag::Kind;
  return {
      .name = "generate",
      .summary = "Try a model on a prompt",
      .examples =
          "zerotrain generate runs/demo/final --prompt 'What is ZeRO?'\n"
          "zerotrain generate distilbert/distilgpt2 --prompt 'The tide' --temperature 0.8 --seed 1",
      .flags = {{"model", Kind::path, "DIR",
                 "A Hugging Face folder, a hub id, an adapter, a checkpoint or a run's output_dir", true},
                {"--prompt", Kind::text, "TEXT", "A user's turn if there is a chat template, or text to continue",
                 true},
                {"--system", Kind::text, "TEXT", "A system turn before the prompt"},
                {"--raw", Kind::toggle, "", "Continue the prompt as it is, without the chat template"},
                {"--max-new-tokens", Kind::integer, "N", "Stop after this many tokens; 64 by default"},
                {"--temperature", Kind::number, "T", "Above 0, draw tokens at random; by default the text is greedy"},
                {"--top-p", Kind::number, "P", "Draw among the likeliest tokens that have this probability together"},
                {"--seed", Kind::integer, "N", "For the draws; 0 by default"},
                {"--device", Kind::text, "DEVICE", "Where to compute", false, false, {"auto", "cpu", "cuda"}},
                {"--dtype", Kind::text, "DTYPE", "fp32 by default", false, false, {"fp32", "bf16", "fp16"}}},
      .run = run_generate};
}

}  // namespace zt
