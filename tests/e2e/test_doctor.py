import re

import pytest
from families import FAMILIES
from gpu_jobs import variant_settings
from harness import config_beside_output, tiny_settings, zerotrain


def test_the_doctor_passes_a_sound_machine_and_names_what_it_checked():
    report = zerotrain("doctor", "--device", "cpu").stdout
    assert re.search(r"^LibTorch +2\.\d+", report, re.MULTILINE)
    assert re.search(r"^GPU", report, re.MULTILINE)
    assert len(re.findall(r"^  \w+( +ok 0\.\d\d){3}$", report, re.MULTILINE)) == 40
    assert "a round trip of each collective on 2 ranks" in report
    assert report.endswith("This machine is sound.\n")


def test_the_doctor_refuses_a_gpu_that_is_not_there():
    done = zerotrain("doctor", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "no NVIDIA GPU is visible" in done.stderr


def check_job(settings, ranks, **options):
    config = config_beside_output(settings)
    done = zerotrain("doctor", "--config", config, "--device", "cpu", "--nproc-per-node", ranks, **options)
    assert not settings["run.output_dir"].exists()
    return done.stdout


@pytest.mark.parametrize(
    ("variant", "layout", "shown"),
    [
        ("plain", {"zero.stage": 3, "pipeline.stages": 2, "pipeline.schedule": "zero_bubble"}, "ZeRO-3, 2 stages"),
        ("packed", {"zero.stage": 2, "zero.round_robin_gradients": True, "precision.dtype": "bf16"}, "packed rows"),
        ("window", {"zero.stage": 0, "lora.rank": 4, "precision.dtype": "fp16"}, "mistral"),
        ("dropout", {"pipeline.stages": 2, "pipeline.partition": [1, 1], "model.freeze": ["*.h.1.*"]}, "gpt2"),
    ],
)
def test_the_doctor_passes_a_sound_job_on_four_ranks(tmp_path, variant, layout, shown):
    report = check_job(variant_settings(tmp_path, variant) | layout, 4)
    assert "4 x CPU" in report
    assert shown in report
    assert report.endswith("This job trains what one plain process does.\n")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_doctor_shrinks_a_folder_of_every_family(folder_of, tmp_path, family):
    assert "updates     ok" in check_job(tiny_settings(tmp_path, folder_of(family)), 1)


@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma4_text", "qwen3_5_text", "gpt_oss"])
def test_a_deep_model_with_its_usual_keys_passes(settings, model_type):
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    settings |= {"model.type": model_type, "model.num_hidden_layers": 12, "model.vocab_size": 101}
    settings |= {f"model.{key}_token_id": 0 for key in ("bos", "eos")} | {"precision.dtype": "bf16"}
    assert "updates     ok" in check_job(settings, 1)


def test_the_doctor_names_the_tensor_that_one_rank_gets_slightly_wrong(settings, shim):
    settings |= {"compile.mode": "off", "zero.stage": 2, "pipeline.stages": 2, "pipeline.partition": [5, 1]}
    # In the shrunken model, only the gradient of down_proj has this shape. Rank 3 has the last block.
    report = check_job(settings, 4, env={"LD_PRELOAD": shim("faulty_product"), "FAULT": "3 64 176"}, status=1)
    assert "updates     FAILED" in report
    assert re.search(r"% in (\S+), on rank [23]", report)[1] == "model.layers.5.mlp.down_proj.weight"


def test_the_doctor_refuses_a_bad_job_as_training_would(settings):
    config = config_beside_output(settings)
    assert "unknown key zero.stag" in zerotrain("doctor", "--config", config, "--set=zero.stag=1", status=2).stderr
    assert "add --config" in zerotrain("doctor", "--set=zero.stage=1", status=2).stderr


def test_the_cpu_kernels_can_be_held_to_an_instruction_set(settings):
    assert "CPU (portable" in check_job(settings, 1, env={"ZEROTRAIN_CPU_INSTRUCTIONS": "portable"})
    assert "choose one of" in zerotrain("doctor", env={"ZEROTRAIN_CPU_INSTRUCTIONS": "mmx"}, status=2).stderr
