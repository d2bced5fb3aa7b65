"""Message passing for graphs with loops (Schwing et al., 2012). Start with `updates.py`.

updates        The formulas for the messages μ and λ, and for the beliefs b.
difference     The training loss and its gradient: b less the beliefs d given the labels.
plan, sweeps   The model in the order of a sweep, and the loops that apply the formulas to it.
fixed_point    Sweeping until convergence, helped by `anderson` and `cooling`.
block_descent  The algorithm that queries call. It uses `penalties` for scores such as -1e9.
blending       The few sweeps within one step of training.
wavefront      Best labellings on a grid.
"""
