from tests.execution.test_scripts import run_script


def test_workers_send_back_instances_of_the_scripts_classes(tmp_path):
    script = """
import dataclasses, typing
from torch.utils.data import DataLoader
import aiopipe as ap
from aiopipe.torch import as_iterable_dataset

class Pair(typing.NamedTuple):
    @dataclasses.dataclass
    class Side:
        value: int

    left: object
    right: object

if __name__ == "__main__":
    @dataclasses.dataclass
    class Guarded:
        value: int

    dataset = as_iterable_dataset(ap.range(2).map(lambda x: Pair(Pair.Side(x), Guarded(x))))
    loader = DataLoader(dataset, batch_size=None, num_workers=1, timeout=60)
    print([(type(row), *row) == (Pair, Pair.Side(x), Guarded(x)) for x, row in enumerate(loader)])
"""
    assert run_script(tmp_path, script) == ["[True, True]"]
