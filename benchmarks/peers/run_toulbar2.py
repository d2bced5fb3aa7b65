"""Write toulbar2's best labelling within a time limit. It needs a new process for each model.

Usage: run_toulbar2.py MODEL.LG SECONDS LABELS [vns]
"""

import sys
from pathlib import Path

import pytoulbar2


def main(model, seconds, target, vns=None):
    problem = pytoulbar2.CFN(resolution=6, vns=vns and -4)  # -4 starts it from a limited search
    problem.Read(model)
    result = problem.Solve(timeLimit=int(seconds))
    Path(target).write_text(" ".join(map(str, result[0])) if result else "")


if __name__ == "__main__":
    main(*sys.argv[1:])
