"""The package's glossary, and type aliases that name the axes of the arrays that recur.

The worked example is the square 0 - 1 - 2 - 3 - 0 of variables with 3 states, whose edges a user
gives under two keys: "across" is [(0, 1), (3, 2)] and "down" is [(0, 3), (1, 2)].

The parts of a graph:

node           What factors send messages to: a variable or, in a region graph, an inner region.
               Here there are 4.
group          The factors whose scores the user gives under one key. Here there are 2.
family         Groups that the algorithms treat as one array of factors. Here there is 1, of 4
               factors.
position       A place in a factor's list of nodes. Here there are 2; factor 1, the edge (3, 2), has
               node 3 at position 0.
entries        The scores that one factor can take. Here a table has 9, and a `Potts` has 2.
slot           One position of one factor. It holds the message between that factor and that node.
               Here there are 8.
port           The slots of a family whose messages are all computed by the same code. Here there is
               1; positions with very different numbers of states would get a port each.
tile           Scores laid out in a padded rectangle, so that many are processed as one array. In
               message passing it is a factor's table as one slot sees it: (joint states of the
               other variables, states of the slot's node), here 3 × 3. In a junction tree it is a
               part of a clique's table.
skeleton       A graph as the algorithms see it: index arrays for its nodes, families and schedule,
               with no names and no scores.
narrow, wide   A graph is narrow if it is solved exactly by default, as a forest or by a junction
               tree, and otherwise it is wide. The square is narrow.

Passing messages:

schedule step  Nodes whose messages are updated together, because they share no factor (other than a
               high-arity one). Here there are 2: {0, 2} and {1, 3}.
sweep          One pass over the schedule steps, which updates every message once.
block          The sweeps between two checks of convergence.
lane           One of several problems on the same graph that are solved side by side, such as the
               examples under a `vmap`. Lanes are an array's last axis, which has size 1 if the
               array is the same in all of them.

Learning:

free problem     Inference on a training example with no variable fixed.
clamped problem  Inference on the same example with its labelled variables fixed at their labels.
blending         Taking only a few sweeps between updates of the weights, and keeping the messages
                 from one update to the next.

Shapes use these words as the sizes of axes, and also:

states   The largest number of states of any node. Here 3.
steps    The number of schedule steps. Here 2.
members  The nodes of one schedule step, and one more that is always padding. Here 2 + 1.
width    The slots at the nodes of one schedule step. Here 4.

An index of -1 is padding. An axis of `factors` may have size 1 if all have the same entries.
"""

from typing import Annotated, Any

from jax import Array

Axes = tuple[int, ...]  # a shape, or the numbers of some axes or positions
HostOrDevice = Any  # a NumPy array on the host; a JAX array or a tracer elsewhere
PyTree = Any  # an array, or any nest of containers with arrays as its leaves

# Each of these is a plain `Array` to the type checker. The string names its axes for the reader.
Scalar = Annotated[Array, ""]
PerNode = Annotated[Array, "nodes"]
PerState = Annotated[Array, "nodes states"]
PerFactor = Annotated[Array, "factors"]
Entries = Annotated[Array, "factors entries"]
PerSlot = Annotated[Array, "factors positions"]
Incoming = Annotated[Array, "factors positions states"]  # a message in each slot of a family

# The arrays of the message-passing loop, which have lanes.
PerLane = Annotated[Array, "lanes"]
# Every message λ from a node to a factor. The last row stays zero, for padding to read.
Stored = Annotated[Array, "steps*width+1 states lanes"]
OfSlots = Annotated[Array, "width states lanes"]  # a message in each slot of a schedule step
OfMembers = Annotated[Array, "members states lanes"]  # scores for each node of a schedule step
