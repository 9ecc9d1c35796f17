"""Holding data out, keeping the best model, ending early, and `zerotrain eval`."""

import json
import shutil

import pytest
from harness import (
    ROOT,
    Run,
    assert_close,
    config_beside_output,
    dry_run,
    random_tokens,
    refusal,
    tiny_settings,
    train,
    write_tokens,
    zerotrain,
)
from reference import load_model, loss_of_step
from samples import NO_LABEL, examples_in, jsonl, rows_of, stream_of, write


def score(model, settings, *arguments):
    done = zerotrain("eval", model, "--config", config_beside_output(settings), "--json", *arguments)
    return json.loads(done.stdout)["val_loss"]


@pytest.fixture
def overfitting(tmp_path, llamas):
    """Its validation loss falls while it learns how often tokens come, and rises as it learns its rows by heart."""
    return tiny_settings(tmp_path, llamas[False]) | {
        "data.train": [write_tokens(tmp_path / "few.bin", random_tokens(313))],
        "data.validation": [write_tokens(tmp_path / "others.bin", random_tokens(313, seed=1))],
        "batch.micro_size": 12,
        "optimizer.lr": 0.002,
        "run.steps": 24,
        "run.eval_every": 1,
        "run.eval_at_start": True,
        "checkpoint.keep_best": True,
        "checkpoint.keep": 1,
    }


def best_step(run):
    return min(run.validation, key=run.validation.get)


def assert_best_is_kept(run, settings):
    rows = settings | {"data.train": settings["data.validation"]}
    assert_close([loss_of_step(load_model(run.folder / "best"), rows, 1)], [min(run.validation.values())], 1e-6)


def test_best_is_the_lowest_of_the_run_and_the_summary_has_the_first_the_best_and_the_last(overfitting):
    run = train(overfitting, ranks=2)
    best, losses = best_step(run), run.validation
    assert list(losses) == list(range(25)) and 0 < best < 20
    assert_best_is_kept(run, overfitting)
    summary = (
        f"first {losses[0]:.4f} at step 0, best {losses[best]:.4f} at step {best}, last {losses[24]:.4f} at step 24"
    )
    assert summary in run.stderr and f"best, of step {best}\n" in run.stderr
    models = [overfitting["model.from"], run.folder / "best", run.folder, run.folder / "checkpoints/step-24"]
    scores = [score(model, overfitting) for model in models] + [score(run.final, overfitting, "--nproc-per-node", 2)]
    assert_close(scores, [losses[0], losses[best], *[losses[24]] * 3], 1e-6)


def test_best_outlasts_kills_before_during_and_after_its_export(overfitting, tmp_path, jobs):
    whole = train(overfitting | {"run.output_dir": tmp_path / "whole"})
    best, folder = best_step(whole), overfitting["run.output_dir"]
    # As if killed between the best checkpoint and its export.
    train(overfitting | {"run.steps": best})
    shutil.rmtree(folder / "best")
    job = jobs.train(overfitting | {"run.steps": 100_000, "checkpoint.every": 7})
    job.wait_for_step(folder, best + 2)
    job.close()
    steps = len(Run(folder).steps) + 2
    run = train(overfitting | {"run.steps": steps})
    assert best_step(run) == best and len(run.validation) == len(run.lines) - steps == steps + 1
    assert (folder / "best/model.safetensors").read_bytes() == (whole.folder / "best/model.safetensors").read_bytes()


def test_patience_ends_the_run_counts_across_a_resume_and_can_be_raised(overfitting, tmp_path):
    best = best_step(train(overfitting | {"run.output_dir": tmp_path / "whole"}))
    settings = overfitting | {"run.patience": 3}
    train(settings | {"run.steps": best + 2})
    run = train(settings)
    assert run.column("step")[-1] == best + 3 and "3 validations brought no new best" in run.stderr
    assert json.loads((run.final / "zerotrain.json").read_text())["step"] == best + 3
    assert "Raise run.patience" in train(settings).stderr
    assert train(settings | {"run.patience": 5}).column("step")[-1] == best + 5


def test_the_starting_model_can_be_the_best_and_other_validation_data_starts_the_search_anew(overfitting, tmp_path):
    knows_them = train(
        overfitting | {"data.train": overfitting["data.validation"], "run.output_dir": tmp_path / "base"}
    )
    settings = overfitting | {"model.from": knows_them.final, "optimizer.lr": 0.3, "run.steps": 2, "lora.rank": 2}
    run = train(settings)
    assert best_step(run) == 0 and (run.folder / "best/adapter/adapter_config.json").exists()
    assert_best_is_kept(run, settings)
    assert "starts anew" in train(settings | {"run.steps": 3, "data.validation_samples": 3}).stderr
    assert json.loads((run.folder / "best/zerotrain.json").read_text())["step"] >= 2


@pytest.fixture
def split(settings):
    return settings | {"model.vocab_size": 256, "data.validation_split": 0.25, "data.sequence_length": 64}


def test_a_split_is_by_content_whatever_the_order_the_seed_and_the_other_fields(split, tmp_path):
    records = [{"id": n, "prompt": f"{n % 200}+1=", "completion": str(n % 200 + 1)} for n in range(400)]

    def sides(records, **more):
        job = split | {"data.train": [write(tmp_path / "sums.jsonl", jsonl(records))]} | more
        report = dry_run(job)
        found = [examples_in(rows_of(job, report["samples"])), examples_in(rows_of(job, 999, "--validation"))]
        return [sorted(bytes(tokens).decode() for tokens, _ in side) for side in found]

    kept, held = sides(records)
    assert sorted(kept + held) == sorted(record["prompt"] + record["completion"] for record in records)
    assert not set(kept) & set(held) and 70 < len(held) < 130
    assert sides(records[::-1], **{"run.seed": 5}) == [kept, held]


def test_plain_text_is_split_by_paragraph_and_a_token_file_at_its_end(split, tmp_path):
    text = (ROOT / "configs/corpus/harbour.txt").read_text().strip() + "\n\n"
    job = split | {"data.train": [write(tmp_path / "twice.txt", text + text)]}
    rows = rows_of(job, 4096, "--validation")
    held = bytes(rows[0]["tokens"][:1] + [t for row in rows for t in row["labels"] if t != NO_LABEL]).decode()
    kept = bytes(t for row in rows_of(job, dry_run(job)["samples"]) for t in row["tokens"]).decode(errors="ignore")
    paragraphs = held.strip().split("\n\n")
    assert 0.05 < len(held) / len(2 * text) < 0.5 and paragraphs[: len(paragraphs) // 2] * 2 == paragraphs
    assert all(paragraph in text and paragraph not in kept for paragraph in paragraphs)

    tokens = stream_of(split | {"data.validation_split": None})
    assert rows_of(split, 1, "--validation")[0]["tokens"] == tokens[2250:2314]
    report = dry_run(split)
    assert report["samples"] == 2249 // 64 and "the end of each token file" in report["notices"][-1]


def test_a_split_that_cannot_work_is_refused(split, tmp_path):
    assert "keep one of them" in refusal(split | {"data.validation": split["data.train"]})
    one = split | {"data.train": [write(tmp_path / "one.jsonl", jsonl([{"prompt": "a", "completion": "b"}]))]}
    assert "happens to hold out nothing" in refusal(one | {"data.validation_split": 1e-6})
    assert "leaves nothing to train on" in refusal(one | {"data.validation_split": 0.999999})
    config = config_beside_output(split | {"data.validation_split": None})
    assert "nothing to score" in zerotrain("eval", tmp_path, "--config", config, status=2).stderr


def test_tokens_are_also_counted_without_padding(split, tmp_path):
    records = [{"prompt": "ab", "completion": "c" * length} for length in (3, 9)]
    job = split | {"data.train": [write(tmp_path / "two.jsonl", jsonl(records))], "data.validation_split": None}
    run = train(job | {"data.pack": False, "batch.global_size": 2, "batch.micro_size": 1}, ranks=2)
    assert (run.column("tokens"), run.column("real_tokens")) == ([128] * 3, [4 + 10] * 3)
    assert "without padding, 42 and" in run.stderr


def test_annealing_begins_at_the_checkpoint_with_start_step_and_gets_a_notice_without(settings, tmp_path):
    first = train(settings | {"run.steps": 20})
    anneal = settings | {"run.output_dir": tmp_path / "anneal", "checkpoint.from": first.folder, "run.steps": 24}
    anneal |= {"lr_schedule.type": "linear"}
    report = dry_run(anneal)
    assert "set lr_schedule.start_step = 20" in "".join(report["notices"])
    assert report["weights_from"].endswith("out/checkpoints/step-20")
    anneal |= {"lr_schedule.start_step": 20}
    report, run = dry_run(anneal), train(anneal)
    assert run.column("lr") == pytest.approx([0.003 * left / 4 for left in (3, 2, 1, 0)])
    assert [report["first_lr"], report["last_lr"]] == run.column("lr")[::3] and "start_step" not in run.stderr
    assert "leaves the schedule no steps" in refusal(anneal | {"run.steps": 4, "run.output_dir": tmp_path / "short"})
