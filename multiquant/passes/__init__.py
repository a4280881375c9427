"""Graph passes: functions of a plain `ir.model.Model`. They read op records, and need no backend."""
