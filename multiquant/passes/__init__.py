"""Functions of a plain `ir.Model`. They read op records, and need no backend."""
