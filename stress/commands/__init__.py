"""One module for each of the `kvfence` commands, with its function `run`, and what they share."""
