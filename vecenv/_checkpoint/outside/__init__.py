"""What the envs use from outside: what their factories hold, and the variables that code names.

Nothing is noted while the envs are built. A save surveys the outside of each process as a graph of
*nodes*, and a load compares that graph with the target's live objects, field by field. With
workers, the caller's own objects show what the envs have changed: they cannot have changed those.

A node is a dict, and part of the stored format. It has a `type`, and is of one of three sorts:

- A *record* is compared by its `fields`, which give the number of another node for each step. Its
  `code` does the same for classes and functions, which only lead on to more fields.
- A *leaf* is compared as a whole, by its `digest`. An object inside it is known by its place in the
  leaf's `Inventory`.
- One that `stays` is the target's, such as a lock, a log or shared memory.

A *root* says where in a process some node's object is to be found. docs/checkpoints.rst has the
rule as users see it.
"""
