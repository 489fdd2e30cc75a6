"""All input: taxonomy files, class lists, feature tables and labels.

A taxonomy file goes through four steps. `source` gives text, `rows` and `table` give cells, `detect` proposes
readings, and a reader in `formats` follows one. Only `detect` weighs evidence.
"""
