import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import jax
import pytest

from latentsp.core import compiling

pytest.register_assert_rewrite("suite")

# Tiny models spend their time compiling, so ask for the quickest compiler that this JAX has.
FLAGS = ["--xla_force_host_platform_device_count=4", "--xla_backend_optimization_level=0"]
FLAGS.append("--xla_cpu_parallel_codegen_split_count=1")
if version("jaxlib").startswith("0.10."):
    FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_multi_thread_eigen=false"]
    FLAGS.append("--xla_llvm_disable_expensive_passes=true")
if "LATENTSP_DEFAULT_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])
    # The package compiles small calls at optimisation level 1, which overrides the flag for level 0
    # above and takes twice as long.
    compiling.QUICKEST_OPTIONS["xla_backend_optimization_level"] = 0
# JAX would reserve most of a GPU's memory for the first worker, and leave too little for the rest.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
gc.set_threshold(200_000)  # tracing makes millions of objects, and JAX's caches keep them

MAPPINGS = Path("/proc/self/maps")
MOST_MAPPINGS = 45_000  # Linux allows a process 65,530, and one test can add thousands


def pytest_configure(config):
    """The workers and their subprocesses share compiled programs, for the length of the run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


@pytest.fixture(autouse=True)
def tidy_memory():
    """Drop the compiled programs before they use up the memory mappings, which crashes XLA."""
    yield
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()  # what survives a test is in JAX's caches, so later collections need not visit it


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """For code that is written as users write it, and for optax's."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
