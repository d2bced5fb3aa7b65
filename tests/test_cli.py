import json

import numpy as np
import pytest
from helpers import may_not_converge
from oracles import approx
from test_uai import TEXT, WEIGHTS, write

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
    assert words("--task", "map") == ["MAP", "4", "0", "2", "0", "1"]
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
    assert json.loads(out)["method"] == "mini-buckets" and code == 0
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


@may_not_converge
@pytest.mark.slow
def test_the_demo_beats_its_baseline_and_saves_a_figure(tmp_path, capsys):
    run_demo(tmp_path / "demo.png", show_progress=False, step=12)
    plain, grid = (
        float(line.split()[-1][:-1])
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("  ")
    )
    assert grid > plain + 3 and (tmp_path / "demo.png").stat().st_size > 10_000
