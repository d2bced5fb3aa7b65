"""One file format for parameters, graphs, results, training states and estimators.

A file is an uncompressed zip archive: `manifest.json` describes a tree, and each array is a member
of raw little-endian bytes. Loading runs no code from the file.
"""

import json
import zipfile
from typing import Any

from latentsp.io.files import PathLike, replacing
from latentsp.io.nodes import Reader, Writer
from latentsp.io.values import CannotRebuild
from latentsp.io.version1.reader import Version1Reader

FORMAT = "latentsp"  # tells our manifest from another program's
VERSION = 2  # of the format that `save` writes
_READERS = {1: Version1Reader, 2: Reader}  # by the version that each reads


def save(path: PathLike, value: Any) -> None:
    """Write a value to a file that `load` reads.

    The file is replaced in one step: a crash or a failed write leaves the previous one whole.

    Args:
        path: of the file.
        value: parameters, a `Fit` (the result of `train`), its state, a graph, a data set, the
            result of a query such as `infer`, an estimator, or any pytree of them.

    Raises:
        TypeError: if the value holds something else, such as a function. The error says where.
        OSError: if the file cannot be written.

    >>> import latentsp as lsp
    >>> lsp.save("params.lsp", {"edges": lsp.Potts(0.5)})
    >>> lsp.load("params.lsp")
    {'edges': Potts(weight=0.5)}
    """
    if not isinstance(path, PathLike):
        raise TypeError(f"save takes the path first, then the value; got a {type(path).__name__}")
    writer = Writer()  # describes the value as JSON and collects its arrays; errors call it "value"
    manifest = json.dumps(
        {"format": FORMAT, "version": VERSION, "value": writer.write(value, "value")}
    )
    # `draft` is a temporary file.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("manifest.json", manifest)
        for index, array in enumerate(writer.arrays):
            archive.writestr(f"arrays/{index}", array.tobytes())


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """The bytes of one member, which must be uncompressed and can be read only once.

    Those two rules keep a crafted file from taking more memory than its own size.
    """
    if (info := archive.getinfo(name)).compress_type != zipfile.ZIP_STORED:
        raise zipfile.BadZipFile(f"{name} is compressed")
    del archive.NameToInfo[name]  # so that a second read of this member fails
    return archive.read(info)


def load(path: PathLike, *, like: Any = None) -> Any:
    """Read what `save` wrote. It runs no code from the file.

    Args:
        path: of the file.
        like: needed only if the value holds pytree classes of your own, such as named tuples or
            Equinox modules: a value with the same names. For a `Fit`, its parameters will do.

    Returns:
        The value.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, or if `like` is needed
            and is missing or does not fit.
        OSError: if the file cannot be opened.

    >>> from collections import namedtuple
    >>> import latentsp as lsp
    >>> Layer = namedtuple("Layer", "scale bias")
    >>> lsp.save("layer.lsp", Layer(2.0, 0.5))
    >>> lsp.load("layer.lsp", like=Layer(0.0, 0.0))
    Layer(scale=2.0, bias=0.5)
    """
    with open(path, "rb") as file:
        # A zip file names its first member at byte 30, and `save` writes the manifest first.
        if file.read(64)[30:43] != b"manifest.json":
            raise ValueError(f"{path} is not a latentsp file, or its start is damaged")
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(_read(archive, "manifest.json"))
                if isinstance(manifest, dict) and manifest.get("format") == FORMAT:
                    if (version := manifest["version"]) in _READERS:
                        # The reader rebuilds the value from its JSON, and fetches arrays by number.
                        reader = _READERS[version](lambda index: _read(archive, f"arrays/{index}"))
                        return reader.read_all(manifest["value"], like)
                    problem = (
                        f"has format version {version}, and this release reads up to {VERSION}: a "
                        "newer latentsp wrote it"
                    )
                else:
                    problem = "is not a latentsp file"
        except CannotRebuild as error:  # the file is intact, but `like` or an import is lacking
            problem = f"cannot be rebuilt: {error}"
        except (  # whatever a damaged archive or manifest can make the reader raise
            zipfile.BadZipFile,
            ArithmeticError,
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            problem = f"is damaged: {error}"
    raise ValueError(f"{path} {problem}")
