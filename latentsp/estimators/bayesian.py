"""`BayesianNetwork`, which learns conditional probability tables from a frame with missing cells.

Inside, a frame is a (rows, variables) array of *codes*: the index of each cell's state, or -1 if
the cell is missing. A `Network` holds three dicts by variable: its states, its parents and its
conditional probability table.
"""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from latentsp.core.arrays import as_array
from latentsp.core.containers import by_position
from latentsp.core.status import Status, StatusWarning, report, warn
from latentsp.data.dataset import check_weights, dataset
from latentsp.estimators.network import frames
from latentsp.estimators.network.em import DistinctRows, fit_by_em
from latentsp.estimators.network.frames import Frame
from latentsp.graphs.builders import check_count
from latentsp.graphs.graph import UNARY
from latentsp.io.bif import read_bif, write_bif
from latentsp.io.files import PathLike
from latentsp.learning.models import linear
from latentsp.learning.predict import predict
from latentsp.model.network import Network, ancestral_order, check_size
from latentsp.queries.estimate import estimate_without_warning


def _read_edges(edges: Any) -> dict[Any, tuple]:
    """The parents of every variable that the edges name, in the order of first occurrence."""
    parents: dict[Any, tuple] = {}
    # A set's order varies between processes, and the order of the tables' axes must not.
    for edge in sorted(edges, key=repr) if type(edges) in (set, frozenset) else edges:
        if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
            raise ValueError(f"edges must be (parent, child) pairs of names; got {edge!r}")
        parent, child = edge.tolist() if isinstance(edge, np.ndarray) else edge
        parents.setdefault(parent, ())
        if parent not in parents.setdefault(child, ()):
            parents[child] += (parent,)
    ancestral_order(parents)  # This raises if the edges form a cycle.
    return parents


@dataclass(eq=False, repr=False)
class BayesianNetwork(BaseEstimator):
    """A discrete Bayesian network, learned by EM from a frame in which any cell may be missing.

    A frame has a column for each variable, in any order, of text, categories, Booleans or integers.
    A missing cell is None, NaN, NA or empty text. A column that no edge names is a variable by
    itself.

    Parameters:
        edges: (parent, child) pairs of names.
        hidden: for each variable that is never observed, its number of states or a list of them.
        prior: is added to the count of every entry of every table, so that a combination that was
            not seen is not impossible.
        max_steps, tolerance: EM stops after this many rounds, or once one gains less than this
            fraction of the log-likelihood.
        random_state: seeds `sample`, and the random starts that set hidden states apart.

    Attributes:
        states_, parents_: for each variable, its states and its parents.
        probabilities_: for each variable, an array with an axis for each parent and a last axis
            for the variable itself.
        objective_, n_iter_, status_: the negative log-posterior before each round of EM, the
            number of rounds, and the `Status` with which they ended.

    >>> import pandas as pd
    >>> from latentsp.estimators import BayesianNetwork
    >>> frame = pd.DataFrame({"rain": [True, True, False], "lawn": ["wet", "wet", "dry"]})
    >>> net = BayesianNetwork([("rain", "lawn")], prior=1).fit(frame)
    >>> round(net.query("rain", {"lawn": "wet"})[True], 3)
    0.771
    """

    edges: Any = ()
    hidden: Any = None
    prior: float = 0.25
    max_steps: int = 500
    tolerance: float = 1e-5
    random_state: Any = 0

    @property
    def _network(self) -> Network:
        check_is_fitted(self)
        return Network(self.states_, self.parents_, self.probabilities_)

    def _set_network(self, network: Network) -> Self:
        self.states_, self.parents_ = network.states, network.parents
        self.probabilities_ = network.tables
        return self

    def _hidden_states(self) -> dict[Any, list]:
        """Read the parameter `hidden`, as a list of states for each hidden variable."""
        hidden = {} if self.hidden is None else self.hidden
        if not isinstance(hidden, Mapping):
            raise ValueError(f'hidden must be a dict such as {{"cause": 2}}; got {hidden!r}')
        states = {}
        for name, given in hidden.items():
            if isinstance(given, list | tuple) and 0 < len(given) == len(set(given)):
                states[name] = list(given)
            else:
                states[name] = list(range(check_count(f"hidden[{name!r}]", given, 1)))
        return states

    def _structure(self, frame: Frame) -> Network:
        """The network's variables, states and parents, with placeholder tables of ones."""
        if isinstance(self.edges, Iterator):  # such as a zip, which the next fit would find empty
            self.edges = list(self.edges)
        parents, states = _read_edges(by_position(self.edges)), self._hidden_states()
        if unused := [name for name in states if name not in parents]:
            raise ValueError(f"the hidden variable {unused[0]!r} is in no edge")
        columns_in_no_edge = sorted(set(frame.columns) - parents.keys(), key=repr)
        parents |= dict.fromkeys(columns_in_no_edge, ())
        for name in parents:
            observed = frames.states_of(frame[name]) if name in frame.columns else []
            states.setdefault(name, observed)  # A hidden variable has its states already.
            if not states[name]:
                fault = "has no value in" if name in frame.columns else "is not a column of"
                raise ValueError(
                    f"{name!r} {fault} the frame; if it is never observed, give its number of "
                    f"states, as hidden={{{name!r}: 2}}"
                )
        states = {name: states[name] for name in parents}  # `Network` needs both in one order.
        check_size(states, parents)  # This raises if the tables would be too large.
        tables = {
            name: np.ones([len(states[variable]) for variable in (*parents[name], name)])
            for name in parents
        }
        return Network(states, parents, tables)

    def fit(self, frame: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Learn the tables. Cells are taken to be missing at random.

        Args:
            frame: the examples, one in each row. y is ignored.
            sample_weight: one for each row; weight 2 counts it twice.

        Returns:
            The network. A run that does not converge gives a `StatusWarning`.

        Raises:
            ValueError: for a cycle, a name that is neither a column nor hidden, or a bad setting.
        """
        if not (isinstance(self.prior, numbers.Real) and 0 < float(self.prior) < np.inf):
            raise ValueError(f"prior must be a positive number; got {self.prior!r}")
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more; got {self.tolerance!r}")
        max_rounds, frame = check_count("max_steps", self.max_steps, 1), frames.as_frame(frame)
        network, weights = self._structure(frame), check_weights(sample_weight, len(frame))
        # Identical rows are merged, with their weights summed, so that EM solves each only once.
        rows = DistinctRows(network, frames.to_codes(frame, network.states), np.asarray(weights))
        rng = check_random_state(self.random_state)
        run = fit_by_em(rows, self.prior, self.tolerance, max_rounds, rng)
        self.objective_, self.n_iter_ = np.array(run.objective), len(run.objective)
        self._set_network(run.network)
        self.status_ = Status(run.inference_status)  # that of the last E step
        if self.status_ != Status.OK:
            warn(
                "fit: did not converge: loopy belief propagation failed on some rows", StatusWarning
            )
        elif not run.has_converged:
            self.status_ = Status.NOT_CONVERGED
            warn("fit: did not converge: raise max_steps", StatusWarning)
        return self

    @classmethod
    def from_bif(cls, path: PathLike) -> Self:
        """The network in the BIF file at `path`, which may end in .gz or .xz. Its names are text.

        Raises:
            ValueError: if the file is malformed or too large; the error gives the line.
        """
        network = read_bif(path)
        edges = [(parent, name) for name in network.parents for parent in network.parents[name]]
        return cls(edges)._set_network(network)

    def to_bif(self, path: PathLike) -> None:
        """Write a BIF file at `path`, compressed if that ends in .gz or .xz.

        Raises:
            ValueError: if a name holds a quotation mark or a line break, which BIF cannot.
        """
        write_bif(path, self._network)

    def table(self, variable: Any) -> Frame:
        """The probabilities of a `variable` as a frame, with a row for each of its conditions."""
        network = self._network
        frames.check_names([variable], network.states)
        return frames.table_frame(network, variable)

    def query(self, variable: Any, evidence: Any = None, *, seconds: float | None = None) -> dict:
        """A variable's distribution, by `latentsp.estimate`: exact wherever that fits.

        Args:
            variable: its name.
            evidence: a dict or a Series of other variables' states. A missing one is unknown.
            seconds: as for `estimate`.

        Returns:
            The probability of each state.

        Raises:
            ValueError: for an unknown name or state, and for evidence that is impossible.
        """
        given = frames.as_frame([{} if evidence is None else dict(evidence)])
        frames.check_names([variable, *given.columns], self._network.states)
        # The tables of variables that are not ancestors of these sum to 1, and can be left out.
        network = self._network.ancestors_of([variable, *given.columns])
        layout = network.layout()  # a factor graph, whose potentials are the log-probabilities
        (codes,) = frames.to_codes(given, network.states)
        # Its status is handled below: impossible evidence raises, and `report` warns of the rest.
        result = estimate_without_warning(
            layout.graph, layout.potentials(network.logs), codes, seconds
        )
        if result.status == Status.INFEASIBLE:
            raise ValueError(f"the evidence {dict(evidence)} is impossible: its probability is 0")
        report(result.status, "query")
        # `UNARY` selects the (variables, states) marginals. They are padded to the most states of
        # any variable, and `zip` drops the padding.
        marginals = result.marginals[UNARY][list(network.states).index(variable)]
        return dict(zip(network.states[variable], marginals.tolist(), strict=False))

    def _log_likelihoods(self, frame: Frame, method: str) -> tuple[DistinctRows, np.ndarray]:
        """The frame's distinct rows, and the log-likelihood of the known cells of every row."""
        network = self._network
        rows = DistinctRows(network, frames.to_codes(frame, network.states), np.ones(len(frame)))
        expected = rows.e_step(network)
        log_likelihoods = expected.log_likelihoods[rows.inverse]  # from distinct rows to all rows
        if log_likelihoods.min() == -np.inf:
            label = frame.index.tolist()[log_likelihoods.argmin()]
            raise ValueError(f"row {label!r} is impossible: its known cells have probability 0")
        report(expected.status, method)  # If inference failed, this warns in the caller's name.
        return rows, log_likelihoods

    def score(self, frame: Any, y: None = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of the known cells of each row of `frame`, by `sample_weight`.

        y is ignored. A `ValueError` names an unknown column or state, or an impossible row.
        """
        _, log_likelihoods = self._log_likelihoods(frames.as_frame(frame), "score")
        weights = check_weights(sample_weight, len(log_likelihoods))
        return float(np.average(log_likelihoods, weights=weights))

    def predict(self, frame: Any) -> Frame:
        """A copy of `frame`, in which each missing cell has its likeliest state given its row.

        Variables with no column get one. Where those states are impossible together, the row gets
        its likeliest completion instead. Errors are as for `score`.
        """
        frame = frames.as_frame(frame)
        rows, _ = self._log_likelihoods(frame, "predict")  # This also refuses impossible rows.
        codes, is_incomplete = rows.codes.copy(), ~rows.is_complete
        if is_incomplete.any():
            # Each row is an example on the factor graph `rows.layout`, with its known cells as
            # evidence. Given no inputs, the model `linear` returns its weights as the potentials.
            # `rows.counting` selects loopy belief propagation if exact inference is too costly.
            evidence = list(codes[is_incomplete])
            potentials = rows.layout.potentials(as_array(rows.network.logs, float))
            data = dataset(rows.layout.graph, weights=np.ones(len(evidence)))
            codes[is_incomplete] = predict(
                linear, potentials, data, evidence=evidence, counting=rows.counting
            )
        filled = frames.from_codes(codes[rows.inverse], self.states_, frame.index)
        return frames.formatted_like(filled, frame)

    def sample(self, count: int = 1, random_state: Any = None) -> Frame:
        """A frame of `count` new rows. `random_state` defaults to the network's parameter."""
        network, count = self._network, check_count("count", count, 0)
        rng = check_random_state(self.random_state if random_state is None else random_state)
        codes, scopes = np.zeros((count, len(network.states)), np.int32), network.scopes()
        # Draw each variable after its parents, by inverting its conditional distribution function.
        for name in ancestral_order(network.parents):
            *parents, child = scopes[name]  # the columns of `codes` for its table's axes
            cumulative = network.tables[name].cumsum(-1)[*codes[:, parents].T]
            draws = rng.random((count, 1)) * cumulative[..., -1:]
            codes[:, child] = (draws >= cumulative).sum(1)
        return frames.from_codes(codes, network.states)
