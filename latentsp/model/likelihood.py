"""Soft labels: a log-likelihood for each of the K states of each of the N variables.

Such a label adds scores to the *clamped problem*, the inference that is conditioned on the label.
Inference and data sets read it through the underscored methods, which override those of `Label`.
"""

from collections.abc import Mapping

import numpy as np

from latentsp.core.arrays import as_array, is_concrete, namespace, resize, to_host
from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.containers import by_position, unmasked
from latentsp.core.pytree import pytree
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.evidence import CheckedLabel, Label, allowed_states, as_label, at_padded_size


@pytree
class Likelihood(Label):
    """A soft label or evidence: how well each state of each variable explains what was seen.

    The scores are added to the unaries of the clamped problem, so at temperature 1 the loss is
    −ln Σ_y p(y) exp(Σ_i scores[i, y_i]). It can be differentiated in the scores, which are ℓᶜ in
    Schwing et al. (2012). A task loss is measured against each variable's highest-scoring states.

    Attributes:
        scores: (N, K) log-likelihoods. -inf rules a state out, and a row of zeros says nothing.
            NaN, +inf, or a row that rules every state out raises a `ValueError` where the label is
            used, or sets a status under `jit`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> seen = lsp.Likelihood(np.log([[0.9, 0.1], [1, 1]]))
    >>> marginals = lsp.infer(lsp.chain(2, 2), {"edges": np.log([[3, 1], [1, 3]])}, seen).marginals
    >>> [round(p, 2) for p in marginals["unary"].tolist()[1]]
    [0.7, 0.3]
    """

    scores: HostOrDevice

    @classmethod
    def _of(cls, graph: Graph, label: CheckedLabel) -> "Likelihood":
        """Any checked label as a `Likelihood`. Its bounds on the states' shares are dropped."""
        allowed, scores = allowed_states(graph, label), as_label(label)._scores()
        xp = namespace(allowed, scores)
        return cls(as_array(xp.where(allowed, 0.0 if scores is None else scores, -np.inf), float))

    def _checked(self, graph: Graph, what: str) -> "Likelihood":
        """Check one example's scores, and their values unless traced. `what` begins each error."""
        scores = to_host(as_array(unmasked(by_position(self.scores), what)))
        # NumPy gives bfloat16 the kind "V".
        if scores.shape != graph.shapes[UNARY] or scores.dtype.kind not in "fiuV":
            raise ValueError(
                f"{what}: a Likelihood needs numbers of shape {graph.shapes[UNARY]}; got "
                f"{scores.dtype} of shape {scores.shape}"
            )
        counts, states = to_host(graph.num_states)[:, None], np.arange(graph.max_states)[None]
        xp = namespace(scores, counts)
        # Rule out the states that a variable lacks. A variable with no states is padding, and
        # gets a row of zeros.
        scores = xp.where(states.astype(np.int32) < counts, as_array(scores, float), -np.inf)
        checked = Likelihood(xp.where(counts > 0, scores, 0))
        if is_concrete(checked) and (bad := np.flatnonzero(checked._bad_rows())).size:
            raise ValueError(
                f"{what}: variable {bad[0]} has the log-likelihoods {scores[bad[0]].tolist()}; "
                "they must not be NaN or +inf, nor all -inf"
            )
        return checked

    def _bad_rows(self) -> HostOrDevice:
        """For each variable, whether its scores hold NaN or +inf, or rule every state out."""
        return ~(self.scores < np.inf).all(-1) | (self.scores == -np.inf).all(-1)

    def _at_padded_size(self, graph: Graph) -> "Likelihood":
        """Add rows of zeros, if the user has padded the graph with `pad_graphs`."""
        return Likelihood(at_padded_size(graph, self.scores, 0))

    def _padded(self, shapes: Mapping[str, Axes]) -> "Likelihood":
        """The scores extended to a larger (N, K), so that several examples' can be stacked."""
        size, states = shapes[UNARY]
        with_more_states = resize(self.scores, (len(self.scores), states), -np.inf)
        return Likelihood(resize(with_more_states, [size]))  # the added variables get zeros

    def _states(self) -> HostOrDevice:
        """The (N, K) mask of the allowed states."""
        return self.scores != -np.inf

    def _likeliest(self) -> HostOrDevice:
        """The mask of the states that a task loss counts as right."""
        return self.scores == self.scores.max(-1, keepdims=True)

    def _scores(self) -> HostOrDevice:
        """The finite scores to add to the unaries. `_states` accounts for those of -inf."""
        return namespace(self).where(self._states(), self.scores, 0)

    def _is_bad(self, graph: Graph) -> HostOrDevice:
        """Whether `_checked` would have raised. Under `jit` this sets a status instead."""
        return self._bad_rows().any()
