"""The testbed: a deterministic simulator, checkers, mutants, scenarios and the `kvfence` command."""
