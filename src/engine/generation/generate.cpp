#include "engine/generation/generate.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/hub/hub.hpp"
#include "checkpoint/model_files.hpp"
#include "checkpoint/model_folder.hpp"
#include "data/chat/format.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/generation/forward_pass.hpp"
#include "models/models.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

fs::path find_folder(const fs::path& named) {
  if (is_present(named / "config.json")) return named;
  if (is_present(named / "final" / "config.json")) return named / "final";
  if (is_present(named / "checkpoints")) {
    throw InputError("{}: the run has no final/ yet; write a model with: zerotrain export {} --to DIR", named.string(),
                     shell_word(named.string()));
  }
  return locate_model(named.string(), Fetch::weights);
}

Model describe_model(const fs::path& folder, DType dtype) {
  Config config;
  config.precision.dtype = dtype;
  config.file = folder.string();
  Problems problems;
  std::optional<Model> model = build_model(config, folder, problems);
  problems.raise_if_any();
  return std::move(model).value_or(Model());
}

std::vector<Token> encode_chat(const GenerationRequest& request, const Tokenizer& tokenizer) {
  data::Conversation conversation;
  if (request.system && data::mend_utf8(*request.system) != *request.system) {
    throw InputError("--system: it is not valid UTF-8; give it in UTF-8");
  }
  if (request.system) conversation.turns.push_back(data::turn_of("system", *request.system));
  conversation.turns.push_back(data::turn_of("user", request.prompt));
  try {
    return data::ChatFormat(tokenizer, {}, {}).encode_prompt(conversation);
  } catch (const InputError& error) {
    throw InputError("{}; with --raw the prompt is taken as it is", error.what());
  }
}

void check_prompt(std::span<const Token> tokens, const Model& model, const fs::path& folder) {
  if (tokens.empty()) throw InputError("--prompt: it is empty, and the model has no BOS token; give some text");
  if (const Token largest = std::ranges::max(tokens); largest >= model.vocab_size) {
    throw InputError(
        "--prompt: it holds token {}, and the model in {} has only {}; use text like what it was trained on", largest,
        folder.string(), model.vocab_size);
  }
  if (model.longest_sequence > 0 && std::ssize(tokens) > model.longest_sequence) {
    throw InputError("--prompt: it has {} tokens, and the model in {} takes at most {}; shorten it", tokens.size(),
                     folder.string(), model.longest_sequence);
  }
}

std::unique_ptr<Device> open_device(DeviceChoice choice) {
  try {
    return uses_cuda(choice, 1) ? make_cuda_device(0, {}) : make_cpu_device(usable_cores());
  } catch (const InputError& error) {
    throw InputError("--device, as run.device would be in training, is refused: {}", error.what());
  }
}

}  // namespace

std::string generate(const GenerationRequest& request, const std::function<void(const std::string&)>& on_token) {
  const fs::path folder = find_folder(request.model);
  const Model model = describe_model(folder, request.dtype);
  const ModelFolder weights(folder, model.files);
  Problems problems;
  for (const std::string& notice : weights.check(model.parameters, {}, problems)) log_notice(notice);
  problems.raise_if_any();
  const GenerationConfig settings = read_generation_config(folder);
  for (const std::string& key : settings.unapplied) {
    log_notice(fmt::format("generation_config.json sets {}, which this command does not apply", key));
  }
  if (!is_present(folder / "tokenizer.json")) {
    throw InputError("{}: it has no tokenizer.json; copy the model's tokenizer files there", folder.string());
  }
  const Tokenizer tokenizer = Tokenizer::load(folder);

  const bool chats = tokenizer.has_chat_template() && !request.raw;
  if (request.system && !chats) {
    throw InputError("--system: it needs a chat template, and {}; put that text in --prompt",
                     request.raw ? "--raw leaves that out" : folder.string() + " has none");
  }
  std::vector<Token> tokens = tokenizer.encode(request.prompt);
  if (chats) tokens = encode_chat(request, tokenizer);
  if (const std::optional<Token> bos = tokenizer.bos(); bos && tokens.empty()) tokens.push_back(*bos);
  check_prompt(tokens, model, folder);
  const std::size_t first_shown = chats ? tokens.size() : 0;
  const std::vector<Token> ends = settings.eos_ids.value_or(model.eos_ids);

  const auto device = open_device(request.device);
  ForwardPass pass(model, weights, request.dtype, *device);
  std::string text;
  for (std::int64_t made = 0; made < request.max_new_tokens; ++made) {
    if (model.longest_sequence > 0 && std::ssize(tokens) > model.longest_sequence) {
      log_notice(fmt::format("the text ends here, because the model takes at most {} tokens", model.longest_sequence));
      break;
    }
    std::vector<float> logits = pass.next_logits(tokens);
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
      throw RunError("{}: the model's logits are not finite in {}; {}", folder.string(), name_of(request.dtype),
                     request.dtype == DType::f16 ? "try --dtype bf16" : "its weights are damaged or have diverged");
    }
    penalise_repeats(logits, tokens, settings.repetition_penalty);
    tokens.push_back(choose_token(logits, request.sampling, tokens.size()));
    text = tokenizer.decode(std::span(tokens).subspan(first_shown), true);
    on_token(text);
    if (std::ranges::count(ends, tokens.back()) > 0) break;
  }
  return text;
}

}  // namespace zt
