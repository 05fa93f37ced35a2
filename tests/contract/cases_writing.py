from tests.contract.table import INPUT_LENGTH, OperatorCase

CASES = [
    OperatorCase(
        "progress",
        lambda ds: ds.progress(disable=True),
        list(range(INPUT_LENGTH)),
        retuned=lambda ds: ds.progress("rows", total=9, disable=True),
        min_output_count=INPUT_LENGTH - 1,
    ),
]
