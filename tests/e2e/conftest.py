import functools
import os

import pytest
from harness import TINY_LLAMA, build_shim, tiny_settings
from jobs import Jobs

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session", autouse=True)
def own_data_cache(tmp_path_factory):
    """Keeps tokenized test data out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEROTRAIN_DATA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def settings(tmp_path):
    """A tiny job with a random start, as {"table.key": value}."""
    return tiny_settings(tmp_path)


@pytest.fixture
def jobs():
    with Jobs() as started:
        yield started


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    """Gives the library, to be preloaded, that a NAME.cpp in this folder compiles to."""
    return functools.cache(lambda name: build_shim(name, tmp_path_factory.mktemp("shim")))


@pytest.fixture(scope="session")
def faulty_disk(shim):
    """Gives the environment in which writes to files that match a glob have a fault."""
    return lambda fault, glob: {"LD_PRELOAD": shim("faulty_disk"), "FAULT": fault, "FAULT_PATH": glob}


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """Tiny Hugging Face folders, by whether the head is tied. The untied one is split over several files."""
    from reference import save_random_model

    folder = tmp_path_factory.mktemp("llamas")
    return {
        True: save_random_model(folder / "tied", keys={**TINY_LLAMA, "tie_word_embeddings": True}),
        False: save_random_model(folder / "untied", max_shard_size="60KB"),
    }


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the tiny Hugging Face folder of one of families.FAMILIES. Tests must not change it."""
    from families import FAMILIES
    from reference import save_random_model

    return functools.cache(lambda name: save_random_model(tmp_path_factory.mktemp(name), *FAMILIES[name]))


def pytest_unconfigure(config):
    """Ends the output with one line of counts."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None and not hasattr(config, "workerinput"):
        passed, failed, errors, skipped = (
            len(reporter.stats.get(k, [])) for k in ("passed", "failed", "error", "skipped")
        )
        print(f"{passed} passed, {failed + errors} failed" + (f", {skipped} skipped" if skipped else ""))
