"""Holds chat templates against Transformers: the same ids, and labels on all answers and nothing else.

template_sweep.py [--show] FILE.jinja...
"""

import json
import os
import re
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from harness import tiny_settings
from samples import NO_LABEL, jsonl, show, write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKS = re.compile(
    r"<[|\uff5c][^<>\s'\"]+?[|\uff5c]>|\[\|\w+\|\]|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_turn>"
    r"|<seed:(?:bos|eos)>|</?s>|<SPECIAL_\d+>"
)
PLACE = {"type": "string", "description": "Where, as in 'Bergen' <north>"}
DAYS = {"type": "array", "description": "Which days", "items": {"type": "integer"}}
UNIT = {"type": "string", "description": "The unit", "enum": ["m", "ft"], "default": "m"}
PARAMETERS = {"type": "object", "properties": {"place": PLACE, "days": DAYS, "unit": UNIT}, "required": ["place"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides & \u00e9bb", "parameters": PARAMETERS}}
]


def said(role, word, **more):
    """Each turn has a word of its own: ASK for what is given to the model, and SAY for what it must learn."""
    return {"role": role, "content": f"{word} it's \u00e9" if word else "", **more}


def call(word, number):
    function = {"name": "tide", "arguments": {"place": word, "days": [1, 2], "depth": 2.5, "exact": True}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(word, number):
    return said("tool", word, tool_call_id=f"abcdefgh{number}", name="tide")


ONE = [said("user", "ASK1"), said("assistant", "SAY1")]
TWO = [*ONE, said("user", "ASK2"), said("assistant", "SAY2")]
CALLING = [said("user", "ASK1"), said("assistant", "", tool_calls=[call("SAY1", 1)])]
TWICE = [ONE[0], said("assistant", "", tool_calls=[call("SAY1", 1), call("SAY2", 2)])]
RECORDS = {
    "one answer": {"messages": ONE},
    "two answers": {"messages": TWO},
    "a system turn": {"messages": [said("system", "ASK0"), *TWO]},
    "unused tools": {"messages": ONE, "tools": TOOLS},
    "a last call": {"messages": CALLING, "tools": TOOLS},
    "a call and its result": {
        "messages": [said("system", "ASK0"), *CALLING, result("ASK3", 1), said("assistant", "SAY3"), *TWO[2:]],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [*TWICE, result("ASK3", 1), result("ASK4", 2), said("assistant", "SAY3")],
        "tools": TOOLS,
    },
}


def save_tokenizer_for(folder, template):
    """Bytes, and a special token for each mark that the template spells."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *MARKS.findall(template)}))
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    theirs.save_pretrained(folder)
    return theirs


def faults_of(theirs, record, row, stderr):
    """`row` holds the record alone."""
    messages, tools = record["messages"], record.get("tools")
    marked = "endgeneration" in theirs.chat_template
    expected = theirs.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=marked)
    ids, text = expected["input_ids"], theirs.decode(expected["input_ids"])
    # The last token is only a label. A template that writes no end for a last answer gets one more.
    if row["tokens"][: len(ids) - 1] != ids[:-1] or any(row["tokens"][len(ids) :]):
        return [f"other ids: {theirs.decode(row['tokens'][: len(ids)])!r} for {text!r}"]
    labels = [NO_LABEL, *row["labels"]]
    runs = [[*run] for trained, run in groupby(range(len(labels)), lambda at: labels[at] != NO_LABEL) if trained]
    trained = [theirs.decode([labels[at] for at in run]) for run in runs]
    words = set(re.findall(r"(?:ASK|SAY)\d", json.dumps(messages)))
    faults = [f"{word} is dropped in silence" for word in words if word not in text and "notice" not in stderr]
    faults += [f"{w} has the wrong labels" for w in words if w in text and (w in "".join(trained)) != ("SAY" in w)]
    if marked:
        mask = [int(label != NO_LABEL) for label in labels[: len(ids)]]
        return faults + ["other labels than its marks"] * (
            mask != expected["assistant_masks"] and "not write" not in stderr
        )
    written = [at for at, turn in enumerate(messages) if any(w in text for w in re.findall(r"SAY\d", json.dumps(turn)))]
    if len(runs) != len(written):
        return [*faults, f"{len(runs)} stretches are trained for {len(written)} answers: {trained}"]
    for at, run in zip(written, runs, strict=True):
        prompt = theirs.apply_chat_template(messages[:at], tools=tools, add_generation_prompt=True)["input_ids"]
        if ids[: len(prompt)] != prompt and "split_turns" not in stderr:
            faults.append("a prompt differs in silence")
        if ids[: len(prompt)] == prompt and run[0] != len(prompt):
            faults.append("labels start elsewhere than its prompt ends")
        if labels[run[-1]] not in theirs.added_tokens_decoder and "where to stop" not in stderr:
            faults.append("an answer has no end, in silence")
    return faults


def check_template(template, folder, shown=None):
    """The faults on each record that Transformers can write."""
    theirs = save_tokenizer_for(folder / "tokenizer", template)
    settings = tiny_settings(folder) | {
        "model.vocab_size": 1000,
        "data.tokenizer": folder / "tokenizer",
        "data.sequence_length": 12000,
        "data.pack": False,
        "batch.global_size": 1,
        "batch.micro_size": 1,
    }
    faults = {}
    for name, record in RECORDS.items():
        try:
            theirs.apply_chat_template(record["messages"], tools=record.get("tools"))
        except Exception:
            continue
        # The second record keeps a job whose first has nothing to train from being refused.
        settings["data.train"] = [write(folder / "chat.jsonl", jsonl([record, record | {"messages": ONE}]))]
        done = show(settings, "--json", status=None)
        if done.returncode != 0:
            faults[name] = [f"refused: {done.stderr.strip()}"]
            continue
        row = json.loads(done.stdout)
        faults[name] = faults_of(theirs, record, row, done.stderr)
        if shown is not None and name in ("two answers", "a call and its result"):
            runs = [[*run] for trained, run in groupby(row["labels"], lambda label: label != NO_LABEL) if trained]
            shown.append(([theirs.decode(run) for run in runs], re.findall(r"jsonl:\d+: (.{40})", done.stderr)))
    return faults


def main(arguments):
    files = [Path(argument) for argument in arguments if argument != "--show"]
    right = compared = 0
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ZEROTRAIN_DATA_CACHE"] = folder
            shown = []
            faults = check_template(file.read_text(), Path(folder), shown)
        right += bool(faults) and not any(faults.values())
        compared += len(faults)
        for name, found in faults.items():
            if found:
                print(f"FAULT {file.name}, {name}: {'; '.join(found)}")
        if "--show" in arguments:
            print(file.name, len(faults), *shown, sep="\n    ")
    print(f"{right} of {len(files)} templates are right on all that Transformers can write: {compared} conversations")
    return right < len(files)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
