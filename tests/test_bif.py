"""BIF files: the format's forms, round trips, bad input, and the command."""

import gzip
import json
import re

import numpy as np
import pytest
from oracles import approx
from test_networks import random_network

from latentsp.cli.main import main
from latentsp.estimators import BayesianNetwork
from latentsp.io import bif

PLAIN = """network lawn {
}
variable rain {
  type discrete [ 2 ] { yes, no };
}
variable hose {
  type discrete [ 3 ] { 0, <5, 5+ };
}
variable lawn {
  type discrete [ 2 ] { wet, dry };
}
probability ( rain ) {
  table 0.2, 0.8;
}
probability ( hose ) {
  table 0.5, 0.25, 0.25;
}
probability ( lawn | rain, hose ) {
  (yes, 0) 0.9, 0.1;
  (yes, <5) 1.0, 0.0;
  (yes, 5+) 1.0, 0.0;
  (no, 0) 0.0, 1.0;
  (no, <5) 0.6, 0.4;
  (no, 5+) 1.0, 0.0;
}
"""
HEAD, ROWS = PLAIN[: PLAIN.index("  (yes, 0)")], PLAIN.splitlines()[-7:-1]
WET = [[0.9, 1, 1], [0, 0.6, 1]]
FORMS = {
    "plain": PLAIN,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n").replace("  ", "\t"),
    "old line ends": PLAIN.replace("\n", " // a } remark\r"),
    "one line": re.sub(r"\s*([{}()\[\],;|])\s*", r"\1", PLAIN),
    "no commas": PLAIN.replace(",", "").replace("|", ""),
    "comments": PLAIN.replace("{\n", "{ /* a\n} variable */\n"),
    "properties": PLAIN.replace("{\n", '{ property "a; }" ; property at = (1, 2);\n'),
    "quoted": re.sub(r"\b(rain|yes)\b", r'"\1"', PLAIN),
    "rows reversed": HEAD + "".join(ROWS[::-1]) + "}",
    "default": HEAD + ROWS[0] + "default 1 0;" + ROWS[3] + ROWS[4] + "}",
    "table": HEAD + "table .9 1 1 0 6e-1 1  .1 0 0 1 .4 0;}",
    "tables first": PLAIN[PLAIN.index("probability") :] + PLAIN[: PLAIN.index("probability")],
}


@pytest.fixture
def read(tmp_path):
    def of(text):
        (tmp_path / "lawn.bif").write_bytes(text.encode())
        return BayesianNetwork.from_bif(tmp_path / "lawn.bif")

    return of


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form, read):
    net = read(FORMS[form])
    assert net.states_ == {"rain": ["yes", "no"], "hose": ["0", "<5", "5+"], "lawn": ["wet", "dry"]}
    assert net.edges == [("rain", "lawn"), ("hose", "lawn")]
    np.testing.assert_allclose(net.probabilities_["lawn"][..., 0], WET)
    assert net.query("rain", {"lawn": "wet", "hose": 0})["yes"] == 1


@pytest.mark.parametrize("name", ["net.bif", "net.bif.gz", "net.bif.xz"])
def test_a_network_survives_a_round_trip_with_its_names(name, tmp_path):
    odd = ["a b", "x;}", "// y", "größe", "=1+1", "007", "", " ", "table", "property", "a,b", "/*"]
    for seed in range(6):
        net, rng = random_network(seed, zeros=0.2), np.random.default_rng(seed)
        names = dict(zip(net.states_, rng.permutation(odd).tolist(), strict=False))
        net.states_ = {
            names[x]: rng.permutation(odd)[: len(own)].tolist() for x, own in net.states_.items()
        }
        net.parents_ = {names[x]: tuple(map(names.get, own)) for x, own in net.parents_.items()}
        net.probabilities_ = {names[x]: own for x, own in net.probabilities_.items()}
        net.to_bif(tmp_path / name)
        copy = BayesianNetwork.from_bif(tmp_path / name)
        assert (copy.states_, copy.parents_) == (net.states_, net.parents_)
        for variable, table in net.probabilities_.items():
            np.testing.assert_allclose(copy.probabilities_[variable], table, rtol=1e-14)


def test_a_name_that_cannot_be_written_leaves_the_old_file(read, tmp_path):
    net = read(PLAIN)
    net.states_["lawn"] = ['3"', "dry"]
    with pytest.raises(ValueError, match="quotation mark"):
        net.to_bif(tmp_path / "lawn.bif")
    assert (tmp_path / "lawn.bif").read_text() == PLAIN


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.6, 0.4", "0.6, 0.6", r"line 18: .*\('no', '<5'\) sums to 1.2"),
        ("0.6, 0.4", "0,6 0,4", "line 23: expected a probability from 0 to 1"),
        ("0.6, 0.4", "nan, 0.4", "line 23: expected a probability"),
        ("(no, <5) 0.6, 0.4;", "", r"\('no', '<5'\) is missing"),
        ("(no, <5)", "(no, 0)", "two different rows"),
        ("(no, <5)", "(no, 6)", "line 23: .* not states"),
        ("| rain, hose", "| rain, sun", "'sun' is not declared"),
        ("( rain )", "( rain | lawn )", "cycle"),
        ("[ 3 ]", "[ 4 ]", "'hose' must list 4"),
        ("variable lawn", "variable rain", "declared twice"),
        ("network", "/* network", "not closed"),
        (PLAIN, "", "no variable"),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_names_its_cause(old, new, words, read):
    with pytest.raises(ValueError, match=words):
        read(PLAIN.replace(old, new))


def test_what_is_too_large_is_refused(read, tmp_path):
    (tmp_path / "long.bif.gz").write_bytes(gzip.compress(b" " * (bif.MAX_CHARACTERS + 1), 1))
    with pytest.raises(ValueError, match="longer than the limit"):
        BayesianNetwork.from_bif(tmp_path / "long.bif.gz")
    names = [f"v{i}" for i in range(20)]
    text = "".join(f"variable {x} {{type discrete[4]{{a,b,c,d}};}}" for x in names)
    text += "".join(f"probability({x}) {{table 1 0 0 0;}}" for x in names[1:])
    with pytest.raises(ValueError, match="exceed the limit"):
        read(f"{text} probability({' '.join(names)}) {{default 1 0 0 0;}}")


def test_a_damaged_file_ends_in_a_model_or_a_clear_error(read):
    rng, models = np.random.default_rng(0), 0
    strays = ["\0", '"', "/*", "1e999", "-1", "9" * 5000, "default", "table", "é", "property", "²"]
    for _ in range(1500):
        words = re.split(r"(\W)", rng.choice(list(FORMS.values())))
        for _ in range(rng.integers(1, 4)):
            start, (source, length) = rng.integers(len(words) + 1), rng.integers([300, 12])
            others = [], words[source : source + length], [strays[rng.integers(len(strays))]]
            words[start : start + rng.geometric(0.4) - 1] = others[rng.integers(3)]
        try:
            net = read("".join(words))
        except ValueError as error:
            assert "lawn.bif" in str(error)
        else:
            models += 1
            assert all(np.allclose(table.sum(-1), 1) for table in net.probabilities_.values())
    assert 0 < models < 750


def test_the_command_prints_names(tmp_path, capsys):
    (path := tmp_path / "lawn.bif.gz").write_bytes(gzip.compress(PLAIN.encode()))

    def solve(*options):
        return main(["solve", str(path), *options]), *capsys.readouterr()

    code, out, _ = solve("--observe", "lawn=wet", "--format", "json")
    assert code == 0 and json.loads(out)["marginals"]["rain"]["yes"] == approx(0.19 / 0.51)
    code, out, _ = solve("--observe", "lawn=wet", "--task", "map")
    assert code == 0 and re.search(r"rain\W+no\b.*hose\W+5\+", out, re.DOTALL)
    code, _, err = solve("--observe", "lawn=damp")
    assert code != 0 and "the states of lawn are" in err
