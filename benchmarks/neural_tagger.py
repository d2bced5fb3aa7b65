"""CoNLL-2000 chunking with a network and the sequence layer.

The tagger of examples/bio_tagger.py, 96 wide: embeddings and two convolutions over pieces. A word
of more than nine letters is two pieces, so the mask has holes. A piece has its text, its last three
letters and the word's part of speech. Adam takes 12 epochs in batches of 32. *Without the layer* is
the same network with a softmax at each word. A sentence is broken if an I tag starts a chunk.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import jax
import numpy as np
import optax

from benchmarks.conll import f1, read_tokens
from benchmarks.harness import Context, table, timed
from examples.bio_tagger import Tagger, fit, tag

LENGTHS, EPOCHS, BATCH, LONGEST_PIECE = (32, 96), 12, 32, 9


class Unstructured(Tagger):
    def __call__(self, pieces: jax.Array, is_training: bool = False) -> dict:
        return {"unary": super().__call__(pieces, is_training)["unary"]}


def pieces_of(sentence: list[list[str]]) -> Iterator[tuple[tuple[str, ...], str | None]]:
    """Each piece's features, and its tag if it begins a word."""
    for word, speech, chunk in sentence:
        for text, own in (word[:LONGEST_PIECE], chunk), (word[LONGEST_PIECE:], None):
            if text:
                yield (f"w{text.lower()}", f"s{text[-3:]}", f"p{speech}{own is None}"), own


def encode(sentences: list, vocabulary: dict, tags: tuple) -> tuple[np.ndarray, ...]:
    """Pieces, masks and tags. Index 0 is padding, and 1 a rare feature."""
    pieces = np.zeros((len(sentences), max(LENGTHS), 3), np.int32)
    labels = np.full(pieces.shape[:2], -100, np.int32)
    for row, sentence in enumerate(sentences):
        for place, (features, chunk) in enumerate(pieces_of(sentence)):
            pieces[row, place] = [vocabulary.get(name, 1) for name in features]
            labels[row, place] = tags.index(chunk) if chunk else -100
    return pieces, labels >= 0, labels


def batches(arrays: tuple[np.ndarray, ...]) -> list[tuple[np.ndarray, ...]]:
    """Short sentences are batched apart, which halves the padding."""
    rng, is_long, result = np.random.default_rng(0), arrays[0][:, LENGTHS[0] - 2, 0] > 0, []
    for _ in range(EPOCHS):
        epoch = []
        for length, members in zip(LENGTHS, (~is_long, is_long), strict=True):
            rows = rng.permutation(np.flatnonzero(members))
            rows = rows[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)
            epoch += [tuple(x[own, :length] for x in arrays) for own in rows]
        result += [epoch[i] for i in rng.permutation(len(epoch))]
    return result


def is_broken(tags: list[str]) -> bool:
    return any(b[0] == "I" and a[2:] != b[2:] for a, b in pairwise(["O", *tags]))


def run(context: Context) -> Iterator[str]:
    train, test = (read_tokens(context.data / f"conll2000/{n}.txt") for n in ("train", "test"))
    counts = Counter(name for s in train for features, _ in pieces_of(s) for name in features)
    vocabulary = {name: i for i, name in enumerate((n for n, c in counts.items() if c > 1), 2)}
    kinds = sorted({token[2][2:] for s in train for token in s} - {""})
    tags = ("O", *(f"{place}-{kind}" for kind in kinds for place in "BI"))
    (pieces, mask, labels), held_out = (encode(part, vocabulary, tags) for part in (train, test))
    truth, rows = [[token[2] for token in s] for s in test], []
    for unknown in 0, 0.7:
        known = np.where(np.random.default_rng(0).random(labels.shape) < unknown, -1, labels)
        steps = batches((pieces, mask, known))
        for name, kind in ("without the layer", Unstructured), ("with the layer", Tagger):
            net = kind(tags, len(vocabulary) + 2, 96)
            params, seconds = timed(
                fit, net, steps, optax.adam(optax.cosine_decay_schedule(5e-3, len(steps)))
            )
            guesses = [[tags[i] for i in own if i >= 0] for own in tag(net, params, *held_out[:2])]
            rows.append(
                [
                    name,
                    f"{unknown:.0%}",
                    f"{f1(guesses, truth):.2f}",
                    sum(map(is_broken, guesses)),
                    f"{seconds:.0f}",
                ]
            )
    yield table(
        ["", "tags unknown", "chunk F1", f"broken sentences of {len(test):,}", "seconds"], rows
    )
