"""One module for each kind of row. Each has `rows(bench)`, which yields `Row`s."""
