"""Fit a network as a user would, from a new process. It takes the same input as run_pyagrum.py."""

import sys

import numpy as np
import pandas as pd

from latentsp.estimators import BayesianNetwork

given = np.load(sys.argv[1])
network = BayesianNetwork.from_bif(str(given["network"]))
types = {name: pd.CategoricalDtype(states) for name, states in network.states_.items()}
frame = pd.read_csv(str(given["rows"]), dtype=types, keep_default_na=False, na_values="")
BayesianNetwork(network.edges).fit(frame).to_bif(str(given["fitted"]))
np.savez(sys.argv[2])
