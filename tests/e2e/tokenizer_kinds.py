"""Small tokenizers with the steps of each supported family, trained by the tokenizers library, and text to try them."""

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
CASED_WORDS = (
    "|".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}]{upper}[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}]{lower}"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for upper, lower in ("*+", "+*")
    )
    + LLAMA3_WORDS[LLAMA3_WORDS.index(r"|\p{N}{1,3}") :]
)
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
KINDS = ["gpt2", "smollm2", "llama2", "mistral", "llama3", "qwen", "gemma", "phi4"]

WORDS = ["the", "a", "tide", "ship", "harbour", "rope", "light", "North", "comes", "goes", "answer"]
WORDS += ["user", "assistant", "system", "1984", "7", "it's", "WE'LL"]
AWKWARD = [
    *" \t\n\r\x0b\x0c\x00\x1c\x7f\x85\xa0\u180e\u2003\u2028\u200b\u200d\u3000\ufeff\u2581\ufffd",
    *["  ", "   ", "\n\n", " \n", "'s", "'\u017f", "'RE", "...", "12345", "\u0663\xbd\u2167", "<0x41>", "<|", "<s"],
    *["e\u0301", "\u212b", "a\u0323\u0307\u0323", "\u1112\u1161\u11ab", "\ufb01", "<think>", "[INST]", "<s>", "</s>"],
    *CHATML_TOKENS,
    *LLAMA3_TOKENS,
]
SCRIPTS = [(0x20, 0x7F), (0xA0, 0x250), (0x300, 0x530), (0x590, 0xE80), (0x1AB0, 0x2200), (0x3040, 0x9FFF)]
SCRIPTS += [(0xAC00, 0xD7A4), (0xE000, 0x12000), (0x1D100, 0x1FB00), (0x20000, 0x110000)]


def random_words(draw, count):
    return " ".join(draw.choices(WORDS, k=count))


def random_unicode(draw, parts):
    """Words, awkward spaces and marks, special tokens' spellings, and characters from every plane."""

    def part():
        kind = draw.random()
        if kind < 0.3:
            return draw.choice(["", " "]) + random_words(draw, draw.randint(1, 3))
        if kind < 0.65:
            return draw.choice(AWKWARD)
        script = draw.choice(SCRIPTS)
        return "".join(chr(draw.randrange(*script)) for _ in range(draw.randint(1, 4)))

    return "".join(part() for _ in range(parts))


def training_text():
    draw = random.Random(1)
    return [random_words(draw, 12) + random_unicode(draw, 2) for _ in range(300)]


def start_with(tokenizer, bos):
    special = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)


def byte_level(kind):
    def split_at(words):
        return [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]

    steps = {
        "gpt2": [pre_tokenizers.ByteLevel(False)],
        "smollm2": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)],
        "llama3": split_at(LLAMA3_WORDS),
        "qwen": split_at(QWEN_WORDS),
        "phi4": [pre_tokenizers.Split(Regex(CASED_WORDS), "removed", invert=True), split_at("")[1]],
    }
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
    tokenizer.decoder = decoders.ByteLevel()
    # SmolLM2's vocabulary lacks some bytes, which the library then drops.
    alphabet = [] if kind == "smollm2" else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(training_text(), trainer)
    tokenizer.add_special_tokens({"gpt2": CHATML_TOKENS[:1], "llama3": LLAMA3_TOKENS}.get(kind, CHATML_TOKENS))
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    if kind == "llama3":
        start_with(tokenizer, LLAMA3_TOKENS[0])
        return tokenizer, {"bos_token": LLAMA3_TOKENS[0], "eos_token": LLAMA3_TOKENS[1]}
    return tokenizer, {"eos_token": CHATML_TOKENS[0]}


def sentence_piece(kind):
    """Llama 2's file marks spaces in its normalizer, and Mistral's in its pre-tokenizer. Gemma's puts none first."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=first, limit_alphabet=80, show_progress=False)
    learner.train_from_iterator(training_text(), trainer)
    model = json.loads(learner.to_str())["model"]
    vocabulary, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    vocabulary["\u2581\u2581"] = len(vocabulary)
    merges.append(("\u2581", "\u2581"))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if kind == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    elif kind == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "\u2581\u2581")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps[:3] if kind == "gemma" else steps)
    tokenizer.add_special_tokens(first[:3] + (["[INST]", "[/INST]"] if kind == "mistral" else []))
    start_with(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@functools.cache
def trained(kind):
    return sentence_piece(kind) if kind in ("llama2", "mistral", "gemma") else byte_level(kind)


def save_tokenizer(folder, kind, **settings):
    """Writes tokenizer.json and its settings. Returns the library's own reading of the file, and the EOS's id."""
    tokenizer, named = trained(kind)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **settings}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer.from_file(str(folder / "tokenizer.json")), tokenizer.token_to_id(settings["eos_token"])
