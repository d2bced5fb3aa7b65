"""The benchmarks' downloader, against a local server of made-up files."""

import hashlib
import io
import os
import pickle
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from benchmarks.datasets import download
from benchmarks.datasets.__main__ import main
from benchmarks.datasets.catalogue import SETS
from benchmarks.datasets.pickles import unpickle

TEXT = {"train.txt": b"Cats NNS B-NP\n", "test.txt": b"purr VBP B-VP\n", "READ ME": b"Made up."}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for GitHub. `publish` replaces a set's origin by the given files."""
    root, requests = tmp_path / "server", []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def publish(name, files, patterns=None):
        origin = download.Origin(
            f"a/{name}", "c0ffee", "in/", patterns or tuple(files), download.digest(files)
        )
        monkeypatch.setitem(SETS, name, replace(SETS[name], origins=[origin]))
        (folder := root / f"a/{name}/c0ffee/in").mkdir(parents=True)
        if patterns:
            with zipfile.ZipFile(root / f"a/{name}/c0ffee.zip", "w") as archive:
                for path, content in (files | {"unrelated.txt": b""}).items():
                    archive.writestr(f"top/in/{path}", content)
        else:
            for path, content in files.items():
                (folder / path).write_bytes(content)
        return folder

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{http.server_port}/{{repository}}/{{commit}}"
        monkeypatch.setattr(download, "FILE_URL", url + "/{path}")
        monkeypatch.setattr(download, "ARCHIVE_URL", url + ".zip")
        monkeypatch.setattr(download, "RETRIES", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(publish=publish, requests=requests)
        http.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def png(pixels):
    Image.fromarray(np.uint8(pixels)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def test_a_set_is_downloaded_once_and_its_terms_are_shown(server, tmp_path, capsys):
    server.publish("conll2000", TEXT)
    for data in tmp_path / "first", tmp_path / "second":
        main([str(data), "--cache", str(tmp_path / "cache"), "conll2000"])
        assert contents(data / "conll2000") == TEXT and len(server.requests) == len(TEXT)
        printed = capsys.readouterr().out
        assert "Buchholz" in printed and "Terms: Not stated." in printed


def test_terms_can_be_read_without_a_download(server, tmp_path, capsys):
    main([str(tmp_path / "data"), "--terms"])
    printed = capsys.readouterr().out
    assert all(data_set.terms in printed for data_set in SETS.values())
    assert not server.requests and not (tmp_path / "data").exists()


def test_a_wrong_hash_stops_a_set_before_it_is_read_and_a_rerun_recovers(server, tmp_path, capsys):
    served = server.publish("conll2000", TEXT) / "test.txt"
    served.write_bytes(b"changed")
    (server.publish("scene", {"scene.pickle": b""}) / "scene.pickle").write_bytes(b"no pickle")
    with pytest.raises(SystemExit, match="Could not get scene, conll2000"):
        main([str(tmp_path), "scene", "conll2000"])
    assert download.digest(TEXT) in capsys.readouterr().err
    assert not (tmp_path / "conll2000").exists()
    served.write_bytes(TEXT["test.txt"])
    main([str(tmp_path), "conll2000"])
    assert contents(tmp_path / "conll2000") == TEXT


def test_an_origin_that_is_gone_is_named_and_the_others_go_on(server, tmp_path, capsys):
    (server.publish("scene", {"scene.pickle": b""}) / "scene.pickle").unlink()
    server.publish("conll2000", TEXT)
    with pytest.raises(SystemExit, match=r"Could not get scene\."):
        main([str(tmp_path), "scene", "conll2000"])
    assert "404" in capsys.readouterr().err and contents(tmp_path / "conll2000") == TEXT


def test_images_come_from_one_archive_and_are_reduced_and_padded(server, tmp_path):
    files = {}
    for name, shape in ("tall", (192, 96)), ("wide", (48, 192)):
        files[f"rgb/{name}.jpg"] = png(np.full((*shape, 3), 7))
        files[f"figure_ground/{name}.jpg"] = png(255 * (np.indices(shape)[1] < 20))
    server.publish("weizmann_horses", files, SETS["weizmann_horses"].origins[0].names)
    main([str(tmp_path), "weizmann_horses"])
    with np.load(tmp_path / "weizmann_horses/horses.npz") as horses:
        assert horses["sizes"].tolist() == [[96, 48], [24, 96]]
        assert horses["masks"][0, 0].tolist() == [1] * 10 + [0] * 38 + [-1] * 48
        assert horses["images"][1, :, 0, 0].tolist() == [7] * 24 + [0] * 72
    assert len(server.requests) == 1


def test_a_broken_archive_fails_its_hash(server, tmp_path):
    server.publish("conll2000", TEXT, ("*",)).parent.with_suffix(".zip").write_bytes(b"cut short")
    with pytest.raises(download.WrongHash):
        download.download(SETS["conll2000"].origins[0], tmp_path / "cache")
    assert not list((tmp_path / "cache").rglob("*.zip"))


def test_the_digest_is_that_of_a_sorted_sha256sum_listing():
    a, b = (hashlib.sha256(content).hexdigest() for content in (b"1", b"2"))
    expected = hashlib.sha256(f"{a}  a\n{b}  b\n".encode()).hexdigest()
    assert download.digest({"b": b"2", "a": b"1"}) == expected


def test_pickles_may_hold_arrays_and_nothing_that_runs():
    old = pickle.dumps(np.arange(3), 3).replace(b"numpy._core", b"numpy.core")
    assert unpickle(old).tolist() == [0, 1, 2]
    with pytest.raises(pickle.UnpicklingError, match="getcwd is not allowed"):
        unpickle(pickle.dumps(os.getcwd))
