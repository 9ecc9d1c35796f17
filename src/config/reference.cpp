#include "config/reference.hpp"

#include "config/schema.hpp"
#include "support/wrap.hpp"

namespace zt {
namespace {

using schema::Key;
using schema::TableHelp;

constexpr std::string_view introduction = R"(# Config reference

<!-- Written by: zerotrain reference --format markdown. Change src/config/schema.cpp, not this file. -->

A run is one TOML file. `zerotrain init` writes one that suits this machine, and `zerotrain reference zero.stage`
shows a key's entry in the terminal. This is the least that trains:

```toml
[run]
output_dir = "runs/demo"
steps = 100

[model]
from = "./my-model"

[data]
train = ["corpus/*.txt"]
sequence_length = 256

[batch]
micro_size = 2
```

## Starting with init

```sh
zerotrain init --model ./my-model --data chats.jsonl    # fine-tune
zerotrain init --preset tiny --data 'corpus/*.txt'      # train from a random start
```

`init` reads the model's config and the start of the data, plans the job, and writes `run.toml`. It takes every GPU, or
else one rank on all cores. If the plan exceeds 80% of the free memory (of a GPU, 95%), it takes the cheapest
[layout that fits](planning.md#choosing-a-layout), which on a CPU offloads nothing. Failing that, it tries bf16 optimizer state, LoRA
and an NF4 base, with a notice that this changes the result, and then shortens the rows.
On a CPU it keeps the run to a few minutes, so raise `run.steps` for a real one.

| `--preset` | Llama shape | parameters with the `bytes` tokenizer |
|---|---|---|
| `tiny` | 3 blocks of width 96 | 0.3M |
| `small` | 6 blocks of width 256 | 4.8M |
| `medium` | 12 blocks of width 768 | 76M |
| `large` | 16 blocks of width 2,048 | 970M |

## Rules

- Paths in the file are relative to the file, and paths on the command line to the current folder.
- `--set table.key=value` overrides a key, and `--unset KEY` or `--unset TABLE` leaves one out. A value is read as its
  key's type, and a lone text is a list of one. Setting `run.steps` clears `run.epochs`, and the reverse.
- A choice may be in any case, with `-` or `_`; `"bfloat16"` is `"bf16"`. `5e8` is a whole number, and `"3e-4"` in quotes
  is a number. The file is UTF-8, and may have a BOM and CRLF.
- A key that has no effect beside the other settings gets a notice.
- `output_dir/config.toml` holds the resolved config, with absolute paths, and runs as it is.
- The same command resumes a run. Keys marked † may differ from the saved run's; for the others, see
  [checkpoints](checkpoints.md). `--fresh` moves the earlier run aside instead.
- For completion and checks in an editor, point it at [config.schema.json](config.schema.json), which is what
  `zerotrain reference --format json-schema` prints.

All errors come at once, and the exit status is 2:

```text
run.toml:14: unknown key zero.overlap_com; did you mean zero.overlap_comm?
run.toml:9: batch.global_size = 8 is not a multiple of micro_size 2 x 3 data-parallel ranks; 6 or 12 would work
```
)";

constexpr std::size_t page_columns = 120;

std::vector<const Key*> keys_under(std::string_view name) {
  std::vector<const Key*> keys;
  for (const Key& key : schema::default_keys()) {
    if (key.name == name || key.name.starts_with(std::string(name) + '.')) keys.push_back(&key);
  }
  return keys;
}

std::string name_in_table(const Key& key) { return key.name.substr(key.name.find('.') + 1); }

/// Empty if it has none.
std::string default_of(const Key& key) {
  const Datum value = key.field.write();
  return value.is(Datum::Kind::null) ? "" : toml_text(value);
}

std::string meaning_of(const Key& key) {
  return std::string(key.help) + (key.idle.when.empty() ? "" : fmt::format(" No effect {}.", key.idle.when));
}

std::string text_entry(const Key& key) {
  constexpr std::string_view indent = "    ";
  const std::string fallback = default_of(key);
  const char* const resume = key.on_resume == schema::OnResume::may_differ ? " It may change on resume." : "";
  return fmt::format("{}{}{}\n", key.name, fallback.empty() ? "" : " = ", fallback) +
         wrap(meaning_of(key), indent, indent) +
         wrap(fmt::format("It takes {}.{}", key.field.expects, resume), indent, indent);
}

std::string markdown_row(const Key& key) {
  const std::string fallback = default_of(key);
  return fmt::format("| `{}`{} | {} | {} | {} |\n", name_in_table(key),
                     key.on_resume == schema::OnResume::may_differ ? " †" : "",
                     fallback.empty() ? "" : '`' + fallback + '`', key.field.expects, meaning_of(key));
}

/// The schema of the table `name` within `parent`, which is made if there is none.
Datum& object_in(Datum& parent, std::string_view name) {
  Datum& object = parent.table("properties").table(name);
  object.put("type", Datum::of_text("object"));
  // The model checks the keys of its own config.json.
  object.put("additionalProperties", Datum::of_boolean(name == "model"));
  return object;
}

void add_to_schema(Datum& root, const Key& key) {
  const std::vector<std::string> parts = split_trimmed(key.name, '.');
  Datum* object = &root;
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) object = &object_in(*object, parts[i]);
  Datum& entry = object->table("properties").put(parts.back(), parse_json_datum(key.field.json, key.name));
  entry.put("description", Datum::of_text(meaning_of(key)));
  if (!default_of(key).empty()) entry.put("default", key.field.write());
}

}  // namespace

std::string reference_text(const std::string& name) {
  if (!name.empty() && keys_under(name).empty()) {
    if (!schema::is_inline_model_key(name))
      throw InputError("unknown key {}; {}", name, schema::suggest_key(name).advice);
    return reference_text("model");
  }
  std::string text;
  for (const TableHelp& table : schema::tables()) {
    if (!name.empty() && schema::table_of(name) != table.name) continue;
    if (name.empty() || name == table.name) {
      text += fmt::format("{}[{}]\n{}", text.empty() ? "" : "\n", table.name, wrap(table.help, "", ""));
    }
    for (const Key* key : keys_under(name.empty() ? table.name : std::string_view(name))) {
      text += (text.empty() ? "" : "\n") + text_entry(*key);
    }
  }
  return text;
}

std::string reference_markdown() {
  std::string text(introduction);
  for (const TableHelp& table : schema::tables()) {
    text += fmt::format("\n## [{}]\n\n{}\n| key | default | takes | meaning |\n|---|---|---|---|\n", table.name,
                        wrap(table.help, "", "", page_columns));
    for (const Key* key : keys_under(table.name)) text += markdown_row(*key);
  }
  return text;
}

std::string reference_json_schema() {
  constexpr int levels_down_to_a_key = 4;
  Datum root = Datum::of_table();
  root.put("$schema", Datum::of_text("http://json-schema.org/draft-07/schema#"));
  root.put("title", Datum::of_text("zerotrain's run.toml"));
  root.put("type", Datum::of_text("object"));
  root.put("additionalProperties", Datum::of_boolean(false));
  for (const TableHelp& table : schema::tables()) {
    object_in(root, table.name).put("description", Datum::of_text(table.help));
  }
  for (const Key& key : schema::default_keys()) add_to_schema(root, key);
  return json_text(root, levels_down_to_a_key) + '\n';
}

}  // namespace zt
