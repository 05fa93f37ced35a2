"""The contract suite: ten guarantees, tested on every operator.

A new operator adds a case to one of the `cases_*.py` modules. Case names and the keys of
`INPUT_FACTORIES` are also keys in the stored fixtures of tests/compatibility, so they cannot
change.
"""
