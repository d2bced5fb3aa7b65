"""Training and prediction on data sets, and the losses of single examples.

`train`'s data takes this path from the call to the sweep:

1. train.py gathers the options, and running.py runs the stages (self_training.py may add some).
2. preparation.py checks the options and chooses a criterion (both by options.py), and puts the
   data set on the devices as a source of examples (evaluation/sources.py).
3. loop.py repeats Program 2 of Schwing et al. (2012): optimizers/ proposes weights, and the source
   evaluates them. Outside `jit`, monitor.py drives that loop from the host.
4. evaluation/objective.py picks any minibatch, and differentiates the sum of its examples' losses.
5. evaluation/examples.py runs the user's model, and hands each example's scores to the criterion.
6. criteria/program1.py, or its quicker form criteria/blended.py, poses the example's problems with
   and without its labels, and `latentsp.algorithms` sweeps their messages.

Prediction starts in predict.py and goes on in answers.py. losses.py offers the criteria for one
example, to callers who have a training loop already.
"""
