import itertools
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import may_not_converge
from oracles import approx
from test_uai import TEXT, WEIGHTS, write

import latentsp as lsp
from latentsp.cli.demo import run_demo
from latentsp.cli.main import main

TRIANGLE = "MARKOV 3 2 2 2 3 2 0 1 2 1 2 2 0 2 4 9 1 1 2 4 1 7 5 1 4 8 1 2 6"


@pytest.fixture
def solve(tmp_path, capsys):
    def run(text, *options):
        code = main(["solve", str(write(tmp_path, text)), *map(str, options)])
        return code, *capsys.readouterr()

    return run


def test_each_task_in_the_competitions_format(solve, tmp_path):
    def words(*options):
        code, out, err = solve(
            TEXT, "--format", "uai", "--evidence", write(tmp_path, "1 3 1", "e"), *options
        )
        assert code == 0 and "exact, by variable elimination" in err
        return out.split()

    assert float(words("--task", "partition")[1]) == approx(np.log10(WEIGHTS.sum()))
    assert words("--task", "map") == ["MPE", "4", "0", "2", "0", "1"]
    assert words("--task", "marginal-map", "--query", write(tmp_path, "1 1", "q")) == [
        "MMAP",
        "1",
        "1",
        "1",
    ]
    marginals = words()
    assert marginals[:3] == ["MAR", "4", "2"] and float(marginals[3]) == approx(
        WEIGHTS[0].sum() / WEIGHTS.sum()
    )


def test_a_model_that_does_not_fit_is_bounded_or_unconverged(solve):
    exact = json.loads(solve(TRIANGLE, "--format", "json")[1])
    code, out, _ = solve(TRIANGLE, "--format", "json", "--max-memory", 1e-9)
    assert json.loads(out)["log_partition"] == approx(exact["log_partition"]) and code == 0
    code, out, _ = solve(TRIANGLE, "--format", "json", "--method", "messages")
    bounded = json.loads(out)
    assert (code, exact["quality"], bounded["quality"]) == (0, "exact", "bounded")
    assert exact["log_partition"] < bounded["bound"] < exact["log_partition"] + 1
    code, out, _ = solve(TRIANGLE, "--method", "messages", "--max-sweeps", 1)
    assert code == 4 and "unconverged" in out and "message passing" in out


def test_evidence_beside_the_model_gets_a_notice(solve, tmp_path):
    evidence = write(tmp_path, "1 3 1", "model.uai.evid")
    assert "model.uai.evid is not used" in solve(TEXT)[2]
    assert not solve(TEXT, "--evidence", evidence)[2]


def test_failures_have_their_own_exit_codes(solve):
    code, out, err = solve(TEXT[:30])
    assert code == 1 and not out and "the file ends" in err
    assert solve("MARKOV 1 2 1 1 0 2 0 0")[0] == 3
    assert solve(TRIANGLE, "--method", "exact", "--max-memory", 1e-9)[0] == 1
    assert main(["solve", "no-such-file.uai"]) == 1
    with pytest.raises(SystemExit, match="2"):
        solve(TEXT, "--task", "marginal-map")


def test_a_bayesian_network_that_is_not_normalised_is_read_only_on_request(solve):
    text = "BAYES 1 2 1 1 0 2 0.5 0.25"
    code, out, err = solve(text)
    assert code == 1 and not out and "do not sum to 1" in err and "--as-given" in err
    code, out, err = solve(text, "--as-given", "--format", "json")
    assert (code, err) == (0, "") and json.loads(out)["log_partition"] == approx(np.log(0.75))


def test_logarithms_in_another_base(solve, tmp_path, capsys):
    command = ["solve", str(write(tmp_path, "MARKOV 1 2 1 1 0 2 1 2", "m.LG")), "--format", "json"]
    for options, total in ([], np.e + np.e**2), (["--log-base", "10"], 110):
        assert main(command + options) == 0
        assert json.loads(capsys.readouterr().out)["log_partition"] == approx(np.log(total))
    with pytest.raises(SystemExit, match="2"):
        solve(TEXT, "--log-base", 10)


@pytest.fixture
def python():
    """Start Python with pipes. A process that does not end fails the test, and is killed."""
    started = []

    def start(*arguments, stdout=subprocess.PIPE):
        command = [sys.executable, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def outcome(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


# Ctrl-C arrives as the package starts to import JAX.
IMPORTING = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def hook(event, arguments):
    if event == "import" and arguments[0] == "jax":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
"""


def test_ctrl_c_during_imports_ends_only_the_command_quietly(python, tmp_path, monkeypatch):
    write(tmp_path, IMPORTING, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script = write(tmp_path, "from latentsp.cli.main import main", "latentsp")
    for command in ["-m", "latentsp"], [script]:
        assert outcome(python(*command, "solve", "model.uai")) == (130, "", "")
    assert "KeyboardInterrupt" in outcome(python("-c", "import latentsp"))[2]


def test_ctrl_c_while_reading_ends_quietly(python, tmp_path):
    os.mkfifo(path := tmp_path / "model.uai")
    process = python("-m", "latentsp", "solve", path)
    with open(path, "w"):  # returns once the command has opened it too
        process.send_signal(signal.SIGINT)
        assert outcome(process) == (130, "", "")


# The first method of the search gets Ctrl-C, and then stays in compiled code for ever.
STUCK = """
import os, signal, sys, jax, numpy as np
from latentsp.cli.main import main
from latentsp.queries import portfolio

class Stuck(portfolio.Method):
    def run(self, search):
        if {has_labels}:
            search.offer(np.arange(12) % 8, "a guess")
        os.kill(os.getpid(), signal.SIGINT)
        jax.lax.while_loop(lambda x: x < 2, jax.numpy.sin, 1.0).block_until_ready()

portfolio.MinimumCut = Stuck
sys.exit(main())
"""


@pytest.mark.parametrize("has_labels", [False, True])
def test_ctrl_c_in_compiled_code_prints_the_best_so_far(python, tmp_path, has_labels):
    pairs, labels = np.array(list(itertools.combinations(range(12), 2))), np.arange(12) % 8
    tables = np.random.default_rng(0).normal(size=(len(pairs), 8, 8))
    lsp.write_uai(tmp_path / "m.uai", lsp.factor_graph([8] * 12, {"e": pairs}), {"e": tables})
    options = "--task", "map", "--seconds", 100, "--format", "json"
    script = STUCK.format(has_labels=has_labels)
    code, out, err = outcome(python("-c", script, "solve", tmp_path / "m.uai", *options))
    assert (code, bool(out), err) == (130, has_labels, "")
    if has_labels:
        best = json.loads(out)
        assert (best["quality"], best["labels"]) == ("interrupted", labels.tolist())
        score = tables[np.arange(len(pairs)), *labels[pairs].T].sum()
        assert best["score"] == approx(score, abs=1e-4) and best["bound"] > score


def test_a_closed_pipe_is_a_quiet_end(python, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    process = python("-m", "latentsp", "solve", write(tmp_path, TEXT), stdout=writer)
    os.close(writer)
    assert outcome(process) == (141, None, "")


@may_not_converge
def test_the_demo_beats_its_baseline_and_saves_a_figure(tmp_path, capsys):
    run_demo(tmp_path / "demo.png", show_progress=False, step=12)
    plain, grid = (
        float(line.split()[-1][:-1])
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("  ")
    )
    assert grid > plain + 3 and (tmp_path / "demo.png").stat().st_size > 10_000
