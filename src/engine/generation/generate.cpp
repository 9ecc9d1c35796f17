#include "engine/generation/generate.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdlib>

#include "checkpoint/model_files.hpp"
#include "data/chat/format.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/generation/forward_pass.hpp"
#include "engine/starting_model.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"
#include "support/unfinished.hpp"

namespace zt {
namespace {

/// A model with its weights, from whatever was named.
class Subject {
 public:
  explicit Subject(const GenerationRequest& request) : trained_(find_trained(request.model)) {
    Config config;
    config.precision.dtype = request.dtype;
    config.file = request.model;
    config.model.from = trained_.from;
    if (trained_.checkpoint) describe_checkpoint(config);
    Problems problems;
    std::optional<StartingModel> start = describe_start(config, Fetch::weights, problems);
    problems.raise_if_any();
    start_ = std::move(start).value_or(StartingModel());
    if (trained_.checkpoint) {
      trained_.checkpoint->check(model().parameters, problems);
    } else {
      for (const std::string& notice : weights_.emplace(start_.source, model()).check({}, false, problems))
        log_notice(notice);
    }
    problems.raise_if_any();
  }

  [[nodiscard]] const Model& model() const { return start_.model; }
  [[nodiscard]] const ModelSource& source() const { return start_.source; }
  [[nodiscard]] const TensorSource& weights() const {
    return weights_ ? static_cast<const TensorSource&>(*weights_) : *trained_.checkpoint;
  }

 private:
  /// Its small files are exported to a folder of their own, so that the run's inputs need not be there any more.
  void describe_checkpoint(Config& config) {
    const Checkpoint& checkpoint = *trained_.checkpoint;
    std::string folder = (fs::temp_directory_path() / "zerotrain-XXXXXX").string();
    if (::mkdtemp(folder.data()) == nullptr)
      throw RunError("{}: cannot make it: {}; set TMPDIR to another folder", folder, describe_errno(errno));
    write_files(small_files_.emplace(folder).path(),
                model_files(checkpoint.run_dir(), checkpoint.run(), config.precision.dtype));
    adopt_model(config, checkpoint);
    config.model = {.from = folder};
    config.data = {};
  }

  TrainedModel trained_;
  std::optional<Unfinished> small_files_;
  StartingModel start_;
  std::optional<StartingWeights> weights_;
};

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
  const Subject subject(request);
  const Model& model = subject.model();
  const fs::path folder = request.model;
  const fs::path& small_files = subject.source().tokenizer;
  GenerationConfig settings = read_generation_config(small_files);
  if (!settings.eos_ids) settings = read_generation_config(subject.source().folder);
  for (const std::string& key : settings.unapplied) {
    log_notice(fmt::format("generation_config.json sets {}, which this command does not apply", key));
  }
  if (!is_present(small_files / "tokenizer.json")) {
    throw InputError("{}: it has no tokenizer.json; copy the model's tokenizer files there", folder.string());
  }
  const Tokenizer tokenizer = Tokenizer::load(small_files);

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
  ForwardPass pass(model, subject.weights(), request.dtype, *device);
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
