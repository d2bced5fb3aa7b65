"""The converter for documents with marked spans, and with the spans that labelling rules found."""

import gzip
import json
from collections.abc import Iterator

from benchmarks.datasets.download import Files

SPLITS = "train", "valid", "test"


def _tags(spans: list, length: int) -> list[str]:
    tags = ["O"] * length
    for start, end, kind in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return tags


def _lines(document: dict, rules: list[int]) -> Iterator[str]:
    """One for each token, and an empty one after a full stop that is in no span."""
    words = document["data"]["text"]
    spans = document["label"], *(document["weak_labels"][rule] for rule in rules)
    has_ended = True
    for word, *tags in zip(words, *(_tags(own, len(words)) for own in spans), strict=True):
        if word.strip():
            yield "\t".join([word, *tags])
            if has_ended := word == "." and set(tags) == {"O"}:
                yield ""
    if not has_ended:
        yield ""


def entities(files: Files) -> dict:
    meta = json.loads(files["meta.json"])
    rules, converted = [meta["lf"].index(name) for name in meta["lf_rec"]], {}
    for split in SPLITS:
        lines = ["\t".join(["token", "tag", *meta["lf_rec"]])]
        for document in json.loads(files[f"{split}.json"]).values():
            lines += _lines(document, rules)
        converted[f"{split}.tsv.gz"] = gzip.compress("\n".join([*lines, ""]).encode(), mtime=0)
    return converted
