"""The words for axes, and the shapes of the arrays that recur.

Take the square 0 - 1 - 2 - 3 - 0 of variables with 3 states, whose edges a user gives in two
groups: "across" is [(0, 1), (3, 2)] and "down" is [(0, 3), (1, 2)].

node      What receives messages: a variable or, in a region graph, an inner region. Here 4.
states    The most states that any node has. Here 3.
group     Factors whose scores the user gives under one key. Here 2.
family    Groups that the algorithms treat as one array of factors. Here 1, with 4 factors.
position  Which of a factor's nodes is meant. Here 2: factor 1 has node 3 at position 0.
entries   The scores that one factor can take. Here 9 for tables, or 2 for `Potts`.
slot      One position of one factor. It holds one message. Here 8.
port      The slots of a family whose messages are the same computation. Here 1.
step      Nodes that share no factor, and so are updated together. Here 2: {0, 2} and {1, 3}.
members   The nodes of one step. Here 2, and one more that is always padding.
width     The slots of one step. Here 4.
lanes     Examples that share a graph under `vmap`, as a last axis. It is 1 where they agree.

A *sweep* takes every step once, and a *block* is the sweeps between two checks of convergence. An
index of -1 is padding. A first axis of `factors` may be 1, if they all share their entries.
"""

from typing import Annotated, Any

from jax import Array

Axes = tuple[int, ...]
HostOrDevice = Any  # a NumPy array on the host; a JAX array or a tracer elsewhere

Scalar = Annotated[Array, ""]
PerNode = Annotated[Array, "nodes"]
PerState = Annotated[Array, "nodes states"]
PerFactor = Annotated[Array, "factors"]
Entries = Annotated[Array, "factors entries"]
PerSlot = Annotated[Array, "factors positions"]
Incoming = Annotated[Array, "factors positions states"]  # a message in each slot of a family

PerLane = Annotated[Array, "lanes"]
Stored = Annotated[Array, "steps*width+1 states lanes"]  # every λ; the last one stays zero
OfSlots = Annotated[Array, "width states lanes"]  # a message in each slot of a step
OfMembers = Annotated[Array, "members states lanes"]
