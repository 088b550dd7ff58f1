import functools
import gc
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdrop as jd
from jaxdrop.cli.main import main
from jaxdrop.sweeps import signature
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.trainer import Trainer

ROOT = Path(__file__).parents[1]

gc.set_threshold(100_000)  # Tracing makes many objects, and collecting them is slow.
QUICK_TO_COMPILE = [
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
]
if jax.__version_info__ < (0, 11):  # It still has an older, quicker code generator.
    QUICK_TO_COMPILE.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*QUICK_TO_COMPILE, os.environ.get("XLA_FLAGS", "")])


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keeps the tests out of the user's folders. Repeated programs compile only once."""
    shared = tmp_path_factory.getbasetemp()  # Each worker of pytest-xdist has a folder in one.
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXDROP_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        paths = [ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
        patch.setenv("JAXDROP_MIRROR", "http://127.0.0.1:1")
        for name, value in {
            "jax_compilation_cache_dir": os.environ.get("JAXDROP_TEST_CACHE")
            or str(shared / "compiled"),
            "jax_persistent_cache_min_compile_time_secs": 0,
            "jax_default_matmul_precision": "highest",
            "jax_traceback_in_locations_limit": 1,
            "jax_disable_most_optimizations": True,  # Most tests are bound by compiling.
        }.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture
def optimised():
    """For the tests that train in earnest."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


_PROGRAMS = {}


@pytest.fixture
def reused_programs(monkeypatch):
    """For tests of bookkeeping: a program that an earlier sweep compiled is not lowered again."""
    lowered = Program.lowered

    def remembered(program, name):
        family, shapes = program.family, program.jitted(name)[1]
        of_one_run = {
            "start": (family.given,),
            "advance": (family.carry, family.given, family.span),
            "score": (family.carry, family.given),
        }
        traced = family.functions[name].trace(*of_one_run[name])
        leaves, structure = jax.tree.flatten((shapes, traced.out_info))
        operations = tuple(signature._parts(traced.jaxpr))
        if "pure_callback" in operations:  # What it calls is no part of the key.
            return lowered(program, name)
        key = operations, structure, str(leaves), str(program.given_per)
        if key not in _PROGRAMS:
            compile_once = functools.cache(lowered(program, name).compile)
            _PROGRAMS[key] = types.SimpleNamespace(compile=lambda _options: compile_once())
        return _PROGRAMS[key]

    monkeypatch.setattr(Program, "lowered", remembered)


@pytest.fixture
def no_figures(monkeypatch):
    """Spares the seconds that a report's figures take, where they are not what is tested."""
    monkeypatch.setattr("jaxdrop.analysis.figures.all_figures", lambda *_: ())
    monkeypatch.setattr("jaxdrop.analysis.forest.pooled_figures", lambda *_: ())


@pytest.fixture(scope="session")
def mnist_dir():
    folder = ROOT / os.environ.get("JAXDROP_TEST_MNIST", "../shared/data/mnist")
    if not (folder / "train-images-idx3-ubyte.gz").exists():
        pytest.skip("MNIST is absent: set JAXDROP_TEST_MNIST to a folder with its four .gz files")
    return folder


@pytest.fixture(scope="session")
def digits():
    return jd.load_dataset("digits")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `jaxdrop` in this process and in an empty folder; gives its status and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture
def compilations():
    """The names of the functions that are compiled during the test."""
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def python():
    """Runs a script in a new interpreter that can import `toy`."""

    def run(script, *arguments, check=True, **environment):
        finished = subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert not check or finished.returncode == 0, finished.stderr
        return finished

    return run


@pytest.fixture
def steps(monkeypatch):
    """The number of steps in each slice that is trained during the test."""
    taken, train = [], Trainer.train

    def counted(self, most):
        taken.append(train(self, most))
        return taken[-1]

    monkeypatch.setattr(Trainer, "train", counted)
    return taken
