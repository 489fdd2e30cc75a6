"""The training recipe of `haframe-fast fit`."""
