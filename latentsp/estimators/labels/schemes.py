"""Tag schemes such as BIO: which tags may follow one another, and which begin or end a sequence.

A tag such as "B-PER" has a prefix and a kind of entity. The prefixes are B (begins an entity), I or
M (inside one), E or L (ends one), S or U (an entity of a single token), and O (outside any entity).
In this file, `masks` has a (tokens, classes) mask for each example: the tags that its labels allow.
"""

import re
from typing import NamedTuple

import numpy as np

from latentsp.estimators.forward_backward import ChainScores

# Each scheme's prefixes. "IOBES" also covers BILOU, which writes L and U for E and S.
PREFIXES = {"BIO": "BIO", "IOBES": "BIOESLU", "BMES": "BMESO"}
OPENS = "BSU"  # the prefixes of an entity's first token
CONTINUES = "IMEL"  # the prefixes of its later tokens
CLOSES = "ESLU"  # the prefixes that mark its last token
_TAG = re.compile(r"(O)|([BIMESLU])(?:[-_](.*))?", re.DOTALL)


def split_tag(tag: object) -> tuple[str, str] | None:
    """The prefix and the kind, as ("B", "PER") for "B-PER"; None if `tag` is not of that form."""
    match = _TAG.fullmatch(tag) if isinstance(tag, str) else None
    return match and (match[1] or match[2], match[3] or "")


class Rules(NamedTuple):
    """A scheme's rules as scores: 0 for what it allows, and -inf for what it forbids."""

    pairs: np.ndarray  # (classes, classes): a tag, and the tag that follows it
    ends: np.ndarray  # (2, classes): a sequence's first tag, and its last

    @classmethod
    def of(cls, scheme: str, classes: np.ndarray) -> "Rules":
        """The rules of a scheme in `PREFIXES`, for classes that are all tags of that scheme."""
        prefixes, kinds = np.array(list(map(split_tag, classes.tolist()))).T
        continues = np.isin(prefixes, list(CONTINUES))
        leaves_open = np.isin(prefixes, list("BIM"))
        # BIO has no closing tag, so its entities may stop anywhere. Other schemes must close them.
        must_continue = leaves_open & (scheme != "BIO")
        can_continue = leaves_open[:, None] & (kinds[:, None] == kinds[None])
        pairs = np.where(continues[None], can_continue, ~must_continue[:, None])
        ends = np.stack([~continues, ~must_continue])
        return cls(*(np.where(allowed, 0, -np.inf).astype(np.float32) for allowed in (pairs, ends)))

    def broken_by(self, masks: list[np.ndarray]) -> np.ndarray:
        """The indices of the examples whose masks of allowed tags leave no valid tagging."""
        unary = np.where(np.concatenate(masks), np.float32(0), -np.inf)
        # Run Viterbi's recursion on scores of 0 and -inf. The best is 0 if some tagging is valid.
        chains = ChainScores(unary, self.pairs, np.cumsum([0, *map(len, masks)]))
        best_scores = chains.with_end_scores(self.ends).totals(np.maximum)
        return np.flatnonzero(best_scores == -np.inf)


def _are_tags_of(scheme: str, classes: np.ndarray) -> bool:
    return all(tag and tag[0] in PREFIXES[scheme] for tag in map(split_tag, classes.tolist()))


def recognised(classes: np.ndarray) -> str | None:
    """The scheme that these classes look like, judging by their names alone, or None.

    Some kind of entity must have a continuing tag, and every such kind must have a B tag. Except in
    BIO, the kinds with a B tag must also be those with an E or L tag.
    """
    scheme = next((name for name in PREFIXES if _are_tags_of(name, classes)), None)
    tags = {tag for tag in map(split_tag, classes.tolist()) if tag}
    begun = {kind for prefix, kind in tags if prefix == "B"}
    continued = {kind for prefix, kind in tags if prefix in CONTINUES}
    ended = {kind for prefix, kind in tags if prefix in "EL"}
    if not continued or not continued <= begun:
        return None
    return scheme if scheme == "BIO" or ended == begun else None


def chosen(option: str | None, classes: np.ndarray, masks: list[np.ndarray]) -> str | None:
    """The scheme to use, given the parameter `scheme` and the training labels' allowed tags.

    If some example breaks the scheme, "auto" gives None, and a named scheme raises a `ValueError`.
    """
    if not (option is None or (isinstance(option, str) and option in ("auto", *PREFIXES))):
        raise ValueError(f'scheme must be "auto", None, or one of {list(PREFIXES)}; got {option!r}')
    scheme = recognised(classes) if option == "auto" else option
    if scheme is None:
        return None
    if not _are_tags_of(scheme, classes):
        raise ValueError(f"the classes {classes.tolist()} are not all tags of the {scheme} scheme")
    broken = Rules.of(scheme, classes).broken_by(masks)
    if not broken.size:
        return scheme
    if option == "auto":
        return None
    raise ValueError(
        f"example {broken[0]}: its tags break the {scheme} scheme, as when an entity opens with I; "
        'mend them, or give scheme="auto" or None'
    )


def _needs_no_predecessor(classes: np.ndarray) -> np.ndarray:
    """(classes,) whether each tag can stand without an earlier tag of the same entity."""
    return np.array(
        [not tag or tag[0] not in CONTINUES for tag in map(split_tag, classes.tolist())]
    )


def marks_only_entities(classes: np.ndarray, masks: list[np.ndarray]) -> bool:
    """Whether the annotator tagged some whole entities, and never tagged a token as "O"."""
    has_kinds = any(tag and tag[1] for tag in map(split_tag, classes.tolist()))
    # The prefixes of IOBES include those of BIO. Bare letters must also look like a whole scheme.
    if not (_are_tags_of("IOBES", classes) and (has_kinds or recognised(classes))):
        return False
    allowed = np.concatenate(masks)
    is_known, is_outside = ~allowed.all(1), classes == "O"
    if allowed[is_known][:, is_outside].any():
        return False
    opens = _needs_no_predecessor(classes) & ~is_outside
    if not opens.any():  # No class opens an entity, so the test below would tell nothing.
        return True
    # If single tags are missing at random instead, some entity will have lost its opening tag. That
    # shows as a continuing tag straight after an unknown one.
    follows_unknown = np.concatenate([np.append(False, mask.all(1))[:-1] for mask in masks])
    cannot_open = ~allowed[:, opens].any(1)
    return not (follows_unknown & cannot_open).any()


def with_closed_entities(classes: np.ndarray, masks: list[np.ndarray]) -> list[np.ndarray]:
    """Take each tagged entity to be whole: forbid the unknown token after it to continue it."""
    not_continuing = _needs_no_predecessor(classes)
    closed = [mask.copy() for mask in masks]
    for mask in closed:
        is_unknown = np.asarray(mask.all(1))
        mask[1:][is_unknown[1:] & ~is_unknown[:-1]] = not_continuing
    return closed
