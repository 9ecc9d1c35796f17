"""Templates of any format are run as Transformers runs them, and their answers are found."""

import json

import pytest
from harness import dry_run
from samples import examples_in, jsonl, rows_of, write
from template_sweep import CALLING, ONE, TOOLS, TWO, call, check_template, result, said, save_tokenizer_for

CALLS = (
    "{% for c in m.tool_calls %}<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}<|called|>{% endfor %}"
)
LISTED = "{% if tools %}{{ tools | tojson(indent=2) }}{% endif %}"
# Each has a way of its own to end a turn, or to make a prompt differ from a history.
FORMATS = {
    "plain": "<|{{ m.role }}|>\n{{ m.content }}CALLS<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}",
    "eos after the last": "<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
    "always prompts": "<|head|>{{ m.role }}:{{ m.content }}CALLS<|said|><|end|>{% endfor %}<|head|>assistant:",
    "ended by the next turn": "{{ {'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|seen|>'}[m.role] }}"
    "{{ m.content }}CALLS{% endfor %}{{ '<|bot|>' if add_generation_prompt }}",
    "three ends": "<|start|>{{ m.role }}<|text|>{{ m.content }}CALLS"
    "{{ '<|wait|>' if m.tool_calls else '<|done|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}",
    "opens thoughts": "<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}",
    "no special token": "{{ m.role }}: {{ m.content }}CALLS{{ '\n\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
    "marked": "<|{{ m.role }}|>{% if m.role == 'assistant' %}Well: {% generation %}{{ m.content }}CALLS<|end|>\n"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
    "no calls": "<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
}
TRAINED = {
    "plain": "SAY1<|end|>SAY2<|end|>",
    "eos after the last": "SAY1<|end|>SAY2<|end|>",
    "always prompts": "SAY1<|said|><|end|>SAY2<|said|><|end|>",
    "ended by the next turn": "SAY1<|user|>SAY2<|user|>",
    "three ends": "<|text|>SAY1<|end|><|text|>SAY2<|done|>",
    "opens thoughts": "SAY1<|end|>SAY2<|end|>",
    "no special token": " SAY1\n\n SAY2\n\n",
    "marked": "SAY1<|end|>\nSAY2<|end|>\n",
    "no calls": "SAY1<|end|>SAY2<|end|>",
}
EXPRESSIONS = r"""
{{ d }} {{ d | tojson }} {{ d | tojson(indent=1, sort_keys=true, ensure_ascii=true) }} {{ d | tojson(separators=(',', ':')) }}
{% for k, v in d | dictsort %}{{ k ~ v }}{{ loop.cycle('a', 'b') }}{{ loop.revindex }}{% endfor %} {{ d.items() | list }}
{{ d | items | map('first') | join('+') }} {{ d.keys() | list | reverse | list }} {{ d.values() | select('number') | sum }}
{{ d['items'] is defined }} {{ d.nothing is defined }} {{ d.get('n', 1) }} {{ d.l.0 }} {{ d.l[-1] }} {{ [d] | map(attribute='l.x', default=7) | list }}
{{ 7 / 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 2 ** 10 }} {{ 1.5e3 * 2 }} {{ 0.1 + 0.2 }} {{ 1e-7 }} {{ 2.567 | round(1) }} {{ '12' | int + 'x' | int }} {{ -3 | abs }}
{{ 1 < 2 < 3 }} {{ 3 > 2 > 2 }} {{ 'a' < 'b' }} {{ (1, 2) == [1, 2] }} {{ 4 is divisibleby 2 }} {{ none is sameas none }} {{ 2 is in [1, 2] }} {{ 1 is integer }}
{{ s | upper }} {{ s | lower }} {{ s | capitalize }} {{ s.title() }} {{ s | length }} {{ s[3] }} {{ s[2:-2] }} {{ s[::-1] }} {{ [s, "it's"] }}
{{ s.split() }} {{ s.split(None, 1) }} {{ s.rsplit(' ', 1) }} {{ s.splitlines() }} {{ s.partition('c') }} {{ s.find('c') }} {{ s.count('a') }}
{{ s.startswith(('x', ' ')) }} {{ s.strip().removeprefix('a') }} {{ s | replace('a', 'b', 1) }} {{ s | indent(2, true) }} {{ '-' * 3 }} {{ [0] * 2 }}
{{ '<' + s | safe + '"' }} {{ '<' ~ s | safe }} {{ s | e }} {{ '%s=%d%%' % ('a', 2) }} {{ '{1}{0}{{{n}}}'.format(1, 2, n=3) }}
{{ ['b', 'A', 'a'] | unique | list }} {{ ['b', 'A'] | sort(reverse=true) }} {{ [3, 1] | min }} {{ [3, 1] | max }} {{ 'yes' if [] | select }} {{ [3, 1].index(1) }}
{% set a, b = 1, 2 %}{% set c | upper | trim %} x{% set a = 5 %} {% endset %}{{ (a, b, c) }} {% filter upper %}y{% endfilter %} {% raw %}{{ z }}{% endraw %}
{% macro outer(n) %}{% macro inner() %}{{ n }}{% endmacro %}{{ inner() }}{{ outer(n - 1) if n }}{% endmacro %}{{ outer(12) }} {{ dict(a=1) }} {{ namespace({'a': 2}).a }}
{% for i in range(4) if i is odd %}{{ loop.index }}{{ loop.length }}{% else %}no{% endfor %} {{ {2: 'b', 1: 'a'} | dictsort }} {{ none | selectattr('a') | list }}
"""  # noqa: E501


def format_named(name):
    return LISTED + "{% for m in messages %}" + FORMATS[name].replace("CALLS", CALLS)


@pytest.fixture
def settings(settings, tmp_path):
    return settings | {
        "model.vocab_size": 1000,
        "data.tokenizer": tmp_path / "own",
        "data.train": [tmp_path / "own.jsonl"],
        "data.sequence_length": 4000,
        "data.pack": False,
    }


def written(settings, template, records, count=None):
    """Transformers' tokenizer, and each example's text and trained text."""
    theirs = save_tokenizer_for(settings["data.tokenizer"], template + "{# <|user|> <|assistant|> <|system|> #}")
    write(settings["data.train"][0], jsonl(records))
    examples = examples_in(rows_of(settings, count or len(records)))
    return theirs, [(theirs.decode(tokens), theirs.decode(trained)) for tokens, trained in examples]


@pytest.mark.parametrize("name", FORMATS)
def test_ids_are_transformers_and_labels_are_on_the_answers(settings, tmp_path, name):
    faults = check_template(format_named(name) + "{# <|user|> <|assistant|> <|system|> <|tool|> #}", tmp_path)
    assert len(faults) == 7 and not any(faults.values()), faults
    _, [(_, trained)] = written(settings, format_named(name), [{"messages": TWO}])
    assert trained.replace(" it's \u00e9", "") == TRAINED[name]


def test_expressions_mean_what_they_do_to_jinja(settings):
    variables = {
        "d": {"z": 1.0, "n": None, "l": [True, '\u00e9"\U0001f600\x7f'], "e": {}, "b": 2},
        "s": " a\u00c9 c\u00a0a<\n\nb",
    }
    template = EXPRESSIONS + format_named("plain")
    theirs, [(text, _)] = written(settings, template, [{"messages": ONE, "chat_template_kwargs": variables}])
    assert text.splitlines() == theirs.apply_chat_template(ONE, tokenize=False, **variables).splitlines()


def test_every_spelling_of_tools_is_the_same_conversation(settings):
    function = call("SAY1", 1)["function"]
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    system, question, outcome, answer = said("system", "ASK0"), ONE[0], said("tool", "ASK3"), said("assistant", "SAY3")
    callers = [
        said("assistant", "", tool_calls=[call("SAY1", 1)]),
        said("assistant", "", tool_calls=[{"function": as_text}]),
        {"role": "assistant", "tool_calls": json.dumps([function])},
        {"role": "assistant", "content": [], "function_call": as_text},
        {"role": "tool_call", "content": json.dumps(function)},
    ]
    records = [{"messages": [system, question, caller, outcome, answer], "tools": TOOLS} for caller in callers]
    records.append({"messages": records[0]["messages"], "functions": [TOOLS[0]["function"]]})
    speakers = ["human", "function_call", "observation", "gpt"]
    values = [question["content"], json.dumps(function), outcome["content"], answer["content"]]
    turns = [{"from": speaker, "value": value} for speaker, value in zip(speakers, values, strict=True)]
    records.append({"conversations": turns, "system": system["content"], "tools": json.dumps([TOOLS[0]["function"]])})
    theirs, found = written(settings, format_named("plain"), records)
    text = theirs.apply_chat_template(records[0]["messages"], tools=TOOLS, tokenize=False).rstrip()
    trained = f"<|call|>tide{as_text['arguments']}<|called|><|end|>{answer['content']}<|end|>"
    assert found == [(text, trained)] * len(records)


def test_a_conversation_is_fitted_to_what_a_template_insists_on(settings):
    strict = (
        "{% for m in messages %}{% if m.role == 'developer' %}{{ raise_exception('no') }}{% endif %}<|{{ m.role }}|>"
        "{{ '' + m.content }}{% for c in m.tool_calls %}{{ c.id[8] + c.function.arguments }}{% endfor %}"
        "{{ m.tool_call_id[8] if m.role == 'tool' }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    caller = {"role": "assistant", "content": None, "tool_calls": [{"name": "tide", "arguments": {"a": 1}}]}
    turns = [{"role": "developer", "content": "D"}, {"role": "user", "content": "Q"}, caller]
    turns += [{"role": "tool", "content": {"b": 2}}, {"role": "assistant", "content": "A"}]
    _, [(text, _)] = written(settings, strict, [{"messages": turns}])
    assert (
        text == '<|system|>D<|end|><|user|>Q<|end|><|assistant|>0{"a": 1}<|end|>'
        '<|tool|>{"b": 2}0<|end|><|assistant|>A<|end|>'
    )


def test_a_model_may_have_another_template_for_tools(settings):
    write(settings["data.tokenizer"] / "additional_chat_templates/tool_use.jinja", "TOOLS" + format_named("plain"))
    _, found = written(settings, format_named("plain"), [{"messages": ONE}, {"messages": ONE, "tools": TOOLS}])
    assert [text.startswith("TOOLS") for text, _ in found] == [False, True]


@pytest.mark.parametrize("name", ["plain", "marked", "ended by the next turn", "opens thoughts"])
def test_a_long_conversation_and_turns_that_are_not_trained(settings, name):
    turns = [
        turn for at in range(50) for turn in (ONE[0], {"role": "assistant", "content": f"({at})", "train": at % 7 > 0})
    ]
    _, [(_, trained)] = written(settings, format_named(name), [{"messages": turns}])
    end = TRAINED[name].split("SAY2")[1]
    assert trained == "".join(f"({at}){end}" for at in range(50) if at % 7 > 0)


@pytest.mark.parametrize("trained_first", [True, False])
def test_each_of_two_answers_in_a_row_has_its_own_mark(settings, trained_first):
    answers = [said("assistant", "A") | {"train": trained_first}, said("assistant", "B") | {"train": not trained_first}]
    _, [(_, trained)] = written(settings, format_named("marked"), [{"messages": [ONE[0], *answers]}])
    assert trained == answers[not trained_first]["content"] + "<|end|>\n"


def calling(arguments):
    return [ONE[0], ONE[1] | {"content": "", "tool_calls": [{"name": "tide", "arguments": arguments}]}]


def test_arguments_in_json_get_a_templates_own_syntax_and_any_json_is_a_result(settings):
    own = "c.function.arguments if c.function.arguments is string else c.function.arguments | join('+')"
    template = format_named("plain").replace("c.function.arguments | tojson", own)
    books = [{"type": "book", "title": "X"}]
    records = [
        {"messages": [*calling(arguments), {"role": "tool", "content": books}]}
        for arguments in ('{"a": 1, "b": 2}', "")
    ]
    _, found = written(settings, template, records)
    assert sorted(trained for _, trained in found) == [
        "<|call|>tide<|called|><|end|>",
        "<|call|>tidea+b<|called|><|end|>",
    ]
    assert json.dumps(books) in found[0][0]


def test_a_system_turn_that_only_a_prompt_has_is_trained_by_splitting(settings):
    template = format_named("plain").replace("messages", "messages if m.role != 'system' or add_generation_prompt")
    written(settings, template, [{"messages": [said("system", "A"), *ONE]}])
    assert any("system turns" in notice and "split_turns" in notice for notice in dry_run(settings)["notices"])
    assert dry_run(settings | {"data.split_turns": True})["notices"] == []


@pytest.mark.parametrize("name", ["three ends", "opens thoughts"])
def test_split_turns_trains_each_answer_after_the_prompt_that_is_served(settings, name):
    turns = [*CALLING, result("ASK3", 1), *TWO[1:]]
    theirs, found = written(settings | {"data.split_turns": True}, format_named(name), [{"messages": turns}], 3)
    for at, (text, trained) in zip((1, 3, 5), found, strict=True):
        assert text == theirs.apply_chat_template(turns[:at], add_generation_prompt=True, tokenize=False) + trained
    ends = ["<|wait|>", "<|done|>", "<|done|>"] if name == "three ends" else ["<|end|>"] * 3
    assert [trained[trained.rindex("<") :] for _, trained in found] == ends
    notices = dry_run(settings | {"data.split_turns": True})["notices"]
    assert ["never closes it" in notice for notice in notices] == [True] * (name == "opens thoughts")
    assert "data.split_turns" in dry_run(settings)["notices"][0]


@pytest.mark.parametrize(
    ("template", "turns", "notice"),
    [
        (
            format_named("marked").replace("<|end|>\n{% endgeneration %}", "{% endgeneration %}<|end|>"),
            ONE,
            "learn to stop",
        ),
        (format_named("plain"), [ONE[0], CALLING[1] | {"content": None}], 'a null "content" as None'),
        (format_named("plain"), [ONE[0] | {"name": "Ann"}, ONE[1]], '"name" of a turn (in 1 of 1 record)'),
        (
            format_named("plain"),
            [ONE[0], ONE[1] | {"content": [{"type": "text", "text": "A", "url": "u"}]}],
            "of a part",
        ),
        (format_named("plain"), [ONE[0], ONE[1] | {"content": ""}], "an answer is empty"),
        (format_named("plain"), calling("{'a': 1"), "arguments are not JSON"),
        (
            format_named("plain").replace("{{ m.content }}", "<think></think>{{ m.content }}"),
            [ONE[0], said("assistant", "<think>R</think>A")],
            "<think> twice",
        ),
        (
            format_named("plain").replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
            + "{{ messages[1].content if messages[2:] and messages[1].tool_calls }}",
            [ONE[0], CALLING[1] | {"content": "Let me look."}, result("Fog.", 1)],
            "words after a later turn",
        ),
        (format_named("no calls"), [*CALLING, *TWO[2:]], 'does not write "tool_calls"'),
        (
            format_named("plain").replace("messages", "messages if m.role != 'system'"),
            [said("system", "A"), *ONE],
            "system",
        ),
    ],
)
def test_what_a_template_loses_is_named(settings, template, turns, notice):
    written(settings, template, [{"messages": turns}])
    assert notice in "\n".join(dry_run(settings)["notices"])
