"""CRFsuite, as the peer on chains."""

import tempfile
from collections.abc import Sequence

import pycrfsuite


class Crfsuite:
    """Trains on construction, by L-BFGS. Its `c2` is half of `regularization`."""

    def __init__(
        self, features: Sequence, labels: Sequence, all_states: bool, c1: float = 0.0, c2: float = 1
    ) -> None:
        trainer = pycrfsuite.Trainer(verbose=False)
        for x, y in zip(features, labels, strict=True):
            trainer.append(x, [str(label) for label in y])
        trainer.set_params(
            {
                "c1": c1,
                "c2": c2,
                "feature.possible_states": all_states,
                "feature.possible_transitions": True,
            }
        )
        self.tagger = pycrfsuite.Tagger()
        with tempfile.TemporaryDirectory() as folder:
            trainer.train(f"{folder}/model")
            self.tagger.open(f"{folder}/model")
        self.objective = trainer.logparser.last_iteration["loss"]
        self.num_weights = trainer.logparser.last_iteration["active_features"]

    def predict(self, features: Sequence) -> list[list[str]]:
        return [self.tagger.tag(x) for x in features]
