"""Random access: index maps, permutations, tables and block reads."""
