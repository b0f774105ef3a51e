"""Nested structures of arrays, as a graph takes them."""

import jax

map_arrays, arrays_in, structure_of = jax.tree.map, jax.tree.leaves, jax.tree.structure
static = jax.tree_util.register_static
"""For a hashable class whose objects choose a graph, and are no input of it."""
