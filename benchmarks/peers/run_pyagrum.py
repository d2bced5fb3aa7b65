"""pyAgrum's queries or EM. Run by its own Python, with an input and an output .npz."""

import sys

import numpy as np
import pandas as pd
import pyagrum as gum

given = np.load(sys.argv[1])
network = gum.loadBN(str(given["network"]))
frame = pd.read_csv(str(given["rows"]), dtype=str, keep_default_na=False)

answers = []
if "asked" in given:
    for (_, row), name in zip(frame.iterrows(), given["asked"].tolist(), strict=True):
        engine = gum.LazyPropagation(network)
        engine.setEvidence(row[row != ""].to_dict())
        answers += engine.posterior(name).tolist()
else:
    learner = gum.BNLearner(frame, network, [""])
    learner.useSmoothingPrior(float(given["prior"]))
    learner.useEM(1e-4)
    gum.saveBN(learner.learnParameters(network.dag()), str(given["fitted"]))
np.savez(sys.argv[2], answers=answers)
