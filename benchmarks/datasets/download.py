"""Files from one commit of a GitHub repository, cached and checked against a hash."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile

import pooch

FILE_URL = "https://raw.githubusercontent.com/{repository}/{commit}/{path}"
ARCHIVE_URL = "https://codeload.github.com/{repository}/zip/{commit}"
RETRIES = 2

Files = dict[str, bytes]


class WrongHash(Exception):
    """What arrived is not what was pinned."""


@dataclass(frozen=True)
class Origin:
    repository: str
    commit: str
    folder: str  # ends with a slash, unless it is the root
    names: tuple[str, ...]  # below the folder; with a * in any, the whole commit comes as a zip
    sha256: str  # the `digest` of those files


def digest(files: Files) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, in order of name.

    It covers the contents of an archive and not its bytes, which GitHub may compress anew.
    """
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def members(path: Path, origin: Origin) -> Files:
    """The origin's files in a zip, which keeps everything under one top folder."""
    with ZipFile(path) as archive:
        paths = {entry.partition("/")[2]: entry for entry in archive.namelist()}
        return {
            path.removeprefix(origin.folder): archive.read(entry)
            for path, entry in paths.items()
            if any(fnmatchcase(path, origin.folder + name) for name in origin.names)
        }


def download(origin: Origin, cache: Path) -> Files:
    """The origin's files by name. Nothing is returned, or left in the cache, if the hash fails."""
    place = {"repository": origin.repository, "commit": origin.commit}
    is_archive = any("*" in name for name in origin.names)
    if is_archive:
        urls = {"archive.zip": ARCHIVE_URL.format(**place)}
    else:
        paths = (origin.folder + name for name in origin.names)
        urls = {path: FILE_URL.format(**place, path=quote(path)) for path in paths}
    folder = cache / origin.repository / origin.commit
    store = pooch.create(
        folder, "", registry=dict.fromkeys(urls), urls=urls, retry_if_failed=RETRIES
    )
    saved = [Path(store.fetch(name)) for name in urls]
    if is_archive:
        try:
            files = members(saved[0], origin)
        except BadZipFile:
            files = {}  # which fails the hash
    else:
        files = {name: path.read_bytes() for name, path in zip(origin.names, saved, strict=True)}
    if (found := digest(files)) != origin.sha256:
        for path in saved:
            path.unlink()
        raise WrongHash(
            f"the files from {origin.repository} have SHA-256 {found}, not {origin.sha256}; "
            "they were removed from the cache"
        )
    return files
