"""Generates random pipelines as Python source code.

Hypothesis draws only a seed and a mask of the steps to keep, so it shrinks a failure by dropping
steps. A Hypothesis draw for every argument would take longer than running the pipeline.
"""

import dataclasses
import random
import re

from hypothesis import strategies as st

from tests.property import model
from tests.property.pipeline_builder import PipelineBuilder


class CodeGenerator(random.Random):
    """Draws the arguments of one step as source code. `depth` is its dataset's nesting depth."""

    def __init__(self, seed, profile, epoch, depth=0):
        super().__init__(seed)
        self.is_inner = False
        self.profile = profile
        self.epoch = epoch
        self.depth = depth

    def pick(self, *choices):
        return self.choice(choices)

    def draw_optional(self, text, probability=0.5):
        return text if self.random() < probability else ""

    def draw_boolean(self):
        return self.random() < 0.5

    def draw_size(self):
        return self.randint(1, 4)

    def draw_length(self):
        """Draw a length. Inside the function of a `flat_map`, it depends on the element."""
        if self.depth and self.is_inner:
            return f"to_integer(x) % {self.randint(2, 5)}"
        if self.random() < 0.01:  # Exceeds the first slices and blocks of a stage.
            return self.randint(100, 145)
        return self.pick(0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10, 11, 12)

    def draw_residue(self):
        modulus = self.randint(2, 6)
        return f"{modulus}, {self.randrange(modulus)}"

    def draw_seed(self):
        return self.pick(0, 1, 2, 0, 1, 2, None)

    def draw_delay(self, fn):
        return self.pick(fn, f"make_delayed({fn}, {self.randint(0, 4)})")

    def draw_function(self, fn, failure_probability=0.2):
        """Return `fn`, randomly wrapped to fail on some elements and to be async."""
        if self.random() < failure_probability:
            error = self.pick("ValueError", "ValueError", "KeyError", "StopIteration")
            fn = f"make_failing({self.draw_residue()}, {error}, {fn})"
        return self.draw_delay(fn)

    def draw_predicate(self):
        return self.draw_function(f"make_predicate({self.draw_residue()})")

    def draw_key(self):
        return self.draw_function(f"lambda e: to_integer(e) % {self.randint(2, 3)}")

    def draw_collate(self):
        return self.pick("", "", ", collate=list", f", collate={self.draw_function('list')}")

    def draw_concurrency(self):
        count = self.draw_size()
        return f", concurrency={self.pick(count, count, f'vary_by_build({count}, None, 2)')}"

    def draw_map_arguments(self, fn, failure_probability=0.3, unordered=0.2):
        """Draw the arguments of `map`. Threads are slow to start, so they are drawn rarely."""
        if self.random() < failure_probability:
            fn = f"make_failing({self.draw_residue()}, {self.pick('ValueError', 'KeyError')}, {fn})"
        if self.random() < 0.5:
            return self.draw_delay(fn)
        fn = fn if self.random() < 0.1 else f"make_delayed({fn}, {self.randint(0, 6)})"
        bound = self.draw_optional(self.pick(", max_ahead=4", ", max_bytes=1"), 0.2)
        if self.random() < unordered:
            return f"{fn}, concurrency={self.draw_size()}, ordered=False{bound}"
        return fn + self.draw_concurrency() + bound

    def draw_items(self):
        return f"lambda: range({self.draw_length()})"

    def draw_dataset(self, is_inner=False):
        """Draw another dataset, with up to two steps."""
        gen = CodeGenerator(self.random(), self.profile, self.epoch, self.depth + 1)
        gen.is_inner = is_inner or self.is_inner
        sources, steps = PROFILES[self.profile]
        names = [gen.choice(steps) for _ in range(gen.randint(0, max(0, 2 - self.depth)))]
        pipeline = Pipeline.create(gen.choice(sources), gen)
        for name in names:
            pipeline = pipeline.append_step(name, gen)
        return pipeline.code

    def draw_inputs(self):
        datasets = ["ds", *(self.draw_dataset() for _ in range(self.pick(1, 1, 2)))]
        self.shuffle(datasets)
        return ", ".join(datasets), len(datasets)

    def draw_inner_function(self):
        """Draw a function that returns an inner stream."""
        kind = self.randrange(7)
        if kind < 2:
            item = self.pick("n", "n", f"make_failing({self.draw_residue()})(n)")
            generator = f"lambda x: ({item} for n in make_sequence(x)[1:])"
            return f"make_async_generator({generator}, {self.draw_size()})" if kind else generator
        if kind == 2:
            return self.draw_function(
                self.pick("lambda x: make_sequence(x)[1:]", "lambda x: np.array(make_sequence(x))")
            )
        return self.draw_function(f"lambda x: {self.draw_dataset(is_inner=True)}")


def _draw_arrays(gen):
    rows = f"np.arange({gen.draw_length()})"
    table = f"np.outer({rows}, [1, 2]).astype('int32')"
    return gen.pick(rows, rows, table, f"({rows}, {table})", f"{{'a': {rows}, 'b': ({table},)}}")


def _draw_bounding_steps(gen):
    steps = gen.draw_optional(f".skip({gen.draw_size()})") + gen.draw_optional(".shard(3, 1)", 0.3)
    return f"{steps}{gen.draw_optional('.prefetch(2)', 0.2)}.take({gen.randint(0, 14)})"


def _draw_file(gen, *kinds):
    return f"create_file({gen.choice(kinds)!r}, {gen.draw_length()}, {gen.pick(None, None, 0, 2)})"


def _draw_text_arguments(gen, kind):
    arguments = _draw_file(gen, kind, f"{kind}.gz", f"{kind}.commented")
    if ".commented" in arguments:
        return f"{arguments}, comment='#', compression='gzip'"
    return arguments


def _draw_index_options(gen):
    file_errors = gen.pick("raise", "element")
    return f"indexed=True, index_directory=get_directory('indexes'), file_errors={file_errors!r}"


def _draw_unfold(gen):
    page = f"lambda at: (at + 1 if at < {gen.draw_length()} else None, make_sequence(at)[1:3])"
    return f"ap.unfold(0, {gen.draw_delay(page)})"


def _draw_read_ahead(gen):
    return gen.draw_optional(f", read_ahead={gen.draw_size()}", 0.3)


SOURCES = {
    "range": lambda gen: f"ap.range({gen.draw_length()})",
    "range with a step": lambda gen: f"ap.range({gen.draw_length()}, -5, -2)",
    "count": lambda gen: (
        f"ap.count({gen.draw_size()}, {gen.draw_size()}){_draw_bounding_steps(gen)}"
    ),
    "from_iterable list": lambda gen: f"ap.from_iterable(list(range({gen.draw_length()})))",
    "from_iterable make_records": lambda gen: (
        f"ap.from_iterable(make_records({gen.draw_length()}))"
    ),
    "from_arrays": lambda gen: f"ap.from_arrays({_draw_arrays(gen)})",
    "from_dataframe": lambda gen: (
        f"ap.from_dataframe(make_table({{'n': list(range({gen.draw_length()}))}}))"
    ),
    "from_graph": lambda gen: f"ap.from_graph(ap.range({gen.draw_length()}).skip(1).to_graph())",
    "from_iterable generator": lambda gen: (
        f"ap.from_iterable(make_sync_source({gen.draw_items()}), resume='replay')"
    ),
    "from_iterable async": lambda gen: (
        f"ap.from_iterable(make_async_source({gen.draw_items()}, {gen.draw_size()}), "
        f"resume='replay'{_draw_read_ahead(gen)})"
    ),
    "from_iterable seekable": lambda gen: (
        f"ap.from_iterable(make_seekable_source({gen.draw_items()}){_draw_read_ahead(gen)})"
    ),
    "from_queue": lambda gen: (
        f"ap.from_queue(make_queue(range({gen.draw_length()})), end=None, resume='replay')"
    ),
    "unfold": _draw_unfold,
    "parallel": lambda gen: (
        f"ap.range({gen.draw_length()}).map({gen.draw_function('lambda x: x')})"
        f".parallel(0, partitions={gen.randint(1, 4)})"
    ),
    "list_files": lambda gen: (
        f"ap.list_files(create_files({gen.draw_size()}))"
        f".interleave(ap.read_lines, 2, 1{gen.draw_concurrency()})"
    ),
    "list_files watching": lambda gen: (
        f"ap.list_files(create_files(3), watch=True).take({gen.randrange(4)})"
        ".flat_map(ap.read_lines)"
    ),
    "read_lines": lambda gen: (
        f"ap.read_lines(create_file({gen.pick('txt', 'txt.gz')!r}, {gen.draw_length()}))"
    ),
    "read_lines following": lambda gen: (
        f"ap.read_lines(create_file('txt', 9), follow=True).take({gen.randrange(9)})"
    ),
    "read_jsonl": lambda gen: f"ap.read_jsonl({_draw_text_arguments(gen, 'jsonl')})",
    "read_jsonl indexed": lambda gen: (
        f"ap.read_jsonl({_draw_text_arguments(gen, 'jsonl')}, {_draw_index_options(gen)})"
    ),
    "read_parquet indexed": lambda gen: (
        f"ap.read_parquet(create_file('parquet', {gen.draw_length()}), {_draw_index_options(gen)})"
    ),
    "read_csv": lambda gen: (
        f"ap.read_csv({_draw_text_arguments(gen, 'csv')}, types={{'n': int}}, delimiter=',')"
    ),
    "read_parquet": lambda gen: f"ap.read_parquet(create_file('parquet', {gen.draw_length()}))",
    "read_tfrecord": lambda gen: f"ap.read_tfrecord(create_file('tfrecord', {gen.draw_length()}))",
    "read_tar": lambda gen: (
        f"ap.read_tar(create_file('tar', {gen.draw_length()})).map(lambda e: e['txt'])"
    ),
}
"""Keyed by the public name, followed by a description of the variant."""


def _draw_shard(gen):
    count = gen.draw_size()
    return f"ds.shard({count}, {gen.randrange(count)}, even={gen.pick(None, 'drop', 'pad')!r})"


def _draw_window(gen, options=""):
    shape = f"{gen.draw_size()}, {gen.draw_size()}, {gen.pick(1, 1, 2, 3)}, {gen.draw_boolean()}"
    return f"ds.window({shape}{options})"


def _draw_time_window(gen):
    shape = gen.pick(f"{gen.draw_size() + 1}, {gen.draw_size()}", "3, 3", f"gap={gen.draw_size()}")
    key = gen.draw_optional(f", key={gen.draw_delay('lambda e: to_integer(e) % 2')}", 0.3)
    time = gen.draw_delay(
        gen.pick("lambda e: to_integer(e) % 20", "lambda e: to_integer(e) % 20 ^ 3")
    )
    reduce = gen.draw_delay("lambda total, e: total + to_integer(e)")
    combine = gen.draw_delay("lambda a, b: a + b")
    options = key + gen.draw_optional(f", initial=0, reduce={reduce}, combine={combine}")
    max_skew = gen.draw_optional(f", max_skew={gen.randint(0, 9)}")
    options += gen.draw_optional(", idle_timeout=60", 0.2)
    options += gen.draw_optional(f", watermark='key'{max_skew}", 0.3)
    return f"ds.time_window({shape}, time={time}, lateness={gen.randint(0, 4)}{options})"


def _draw_mix(gen):
    datasets, count = gen.draw_inputs()
    weights = [gen.draw_size(), *(gen.randint(0, 3) for _ in range(count - 1))]
    return f"ap.mix([{datasets}], {weights}, seed={gen.draw_seed()})"


def _draw_choose(gen):
    datasets, count = gen.draw_inputs()
    index_function = gen.draw_function(f"lambda n: n * n // 3 % {count}")
    selector = f"ap.range({gen.randint(0, 20)}).map({index_function})"
    return f"ap.choose([{datasets}], {selector}, stop_on_empty={gen.draw_boolean()})"


def _draw_interleave(gen):
    unordered = f", concurrency={gen.draw_size()}, ordered=False"
    options = gen.pick("", "", gen.draw_concurrency(), gen.draw_concurrency(), unordered)
    fn = gen.draw_inner_function()
    return f"ds.interleave({fn}, {gen.draw_size()}, {gen.randint(1, 3)}{options})"


def _draw_mutating_map(gen):
    """Mutate elements in place, downstream of an operator that buffers them."""
    buffering_step = gen.pick("", ".prefetch(2)", ".cache()", ".batch(2, collate=list)")
    options = gen.draw_optional(gen.draw_concurrency())
    fn = f"make_mutating(to_integer, {gen.draw_size()})"
    return f"ds.map(make_mutable){buffering_step}.map({fn}{options})"


def _draw_retried_map(gen):
    retry = "ap.Retry(2, on=ConnectionError, backoff=0)"
    fn = f"make_delayed(make_flaky(to_integer), {gen.draw_size()})"
    options = gen.draw_optional(gen.draw_concurrency()) + gen.draw_optional(", timeout=60")
    return f"ds.map({fn}, retry={retry}{options})"


def _draw_shuffle(gen, buffer_size=""):
    options = f"seed={gen.draw_seed()}, reshuffle={gen.draw_boolean()}"
    if not buffer_size and gen.randint(0, 3) == 3:
        options += f", block_size={gen.randint(1, 6)}"
    return f"ds.shuffle({buffer_size}{options})"


_MAP_FUNCTIONS = ("to_integer", "lambda e: to_integer(e) + 1", "make_mutable", "make_sequence")

STEPS = {
    "map": lambda gen: f"ds.map({gen.draw_map_arguments(gen.choice(_MAP_FUNCTIONS))})",
    "map failing": lambda gen: f"ds.map({gen.draw_function('lambda e: e', failure_probability=1)})",
    "map mutating": _draw_mutating_map,
    "map retried": _draw_retried_map,
    "map by key": lambda gen: (
        f"ds.map(make_delayed(to_integer, {gen.draw_size()}){gen.draw_concurrency()}, "
        "order_key=lambda e: to_integer(e) % 2)"
    ),
    "map cached": lambda gen: (
        f"ds.map(to_integer).map(make_delayed(abs, {gen.draw_size()}){gen.draw_concurrency()}, "
        f"cache=ap.CallCache(f'{{get_directory(0)}}/calls', version='{gen.getrandbits(32)}'))"
    ),
    "starmap": lambda gen: (
        f"ds.enumerate().starmap({gen.draw_map_arguments('lambda n, e: n + to_integer(e)')})"
    ),
    "random_map": lambda gen: (
        f"ds.random_map({gen.draw_map_arguments('add_noise', 0, 0)}, seed={gen.randrange(3)})"
    ),
    "filter": lambda gen: f"ds.filter({gen.draw_predicate()})",
    "take": lambda gen: f"ds.take({gen.randint(-1, 9)})",
    "skip": lambda gen: f"ds.skip({gen.pick(-1, 0, *range(1, 4), *range(1, 7))})",
    "take_while": lambda gen: (
        f"ds.take_while({gen.draw_function(f'make_predicate(9, {gen.randrange(9)})')})"
    ),
    "skip_while": lambda gen: f"ds.skip_while({gen.draw_predicate()})",
    "enumerate": lambda gen: f"ds.enumerate({gen.randint(-1, 2)})",
    "repeat": lambda gen: f"ds.repeat({gen.pick(0, 1, 2, 2, 2, 3, 3)})",
    "repeat indefinitely": lambda gen: f"ds.repeat(){_draw_bounding_steps(gen)}",
    "concatenate": lambda gen: gen.pick("ds.concatenate({})", "{}.concatenate(ds)").format(
        gen.draw_dataset()
    ),
    "unique": lambda gen: (
        f"ds.unique({gen.draw_optional(gen.draw_function('lambda e: to_integer(e) % 7'), 0.7)})"
    ),
    "apply": lambda gen: "ds.apply(lambda inner: inner.skip(1))",
    "scan": lambda gen: f"ds.scan(0, {gen.draw_function('accumulate')})",
    "scan keyed": lambda gen: (
        f"ds.scan(0, {gen.draw_function('accumulate')}, "
        f"key={gen.draw_delay('lambda e: to_integer(e) % 3')}"
        f"{gen.pick('', ', ttl=3600', ', ttl=4, time=lambda e: to_integer(e) % 20 ^ 3')})"
    ),
    "scan in place": lambda gen: f"ds.scan([], {gen.draw_function('update_window_in_place')})",
    "scan that ends": lambda gen: (
        f"ds.scan(0, {gen.draw_function('accumulate_until_limit')}, "
        f"preserve_cardinality={gen.draw_boolean()})"
    ),
    "window": lambda gen: _draw_window(gen, gen.draw_collate()),
    "window flattened": lambda gen: f"{_draw_window(gen)}.flat_map(lambda w: w)",
    "window by key": lambda gen: _draw_window(gen, f"{gen.draw_collate()}, key={gen.draw_key()}"),
    "time_window": _draw_time_window,
    "batch": lambda gen: f"ds.batch({gen.draw_size()}, {gen.draw_boolean()}{gen.draw_collate()})",
    "batch padded": lambda gen: f"ds.map(make_sequence).batch({gen.draw_size()}, collate=ap.pad())",
    "batch by key": lambda gen: (
        f"ds.batch({gen.draw_size()}, {gen.draw_boolean()}{gen.draw_collate()}, "
        f"key={gen.draw_key()})"
    ),
    "batch with long max_wait": lambda gen: (
        f"ds.batch({gen.draw_size()}{gen.draw_collate()}, max_wait=60)"
    ),
    "batch with expiring max_wait": lambda gen: (
        f"ds.batch(3, collate=list, max_wait={model.EXPIRING_MAX_WAIT}).unbatch()"
    ),
    "batch mutated": lambda gen: f"ds.batch({gen.draw_size()}).map(make_mutating(to_integer, 2))",
    "unbatch": lambda gen: (
        gen.pick("ds", f"ds.batch({gen.draw_size()}{gen.draw_collate()})") + ".unbatch()"
    ),
    "bucket_by_length": lambda gen: (
        f"ds.map(make_sequence).bucket_by_length([2, 4], "
        f"[{gen.draw_size()}, 2, {gen.draw_size()}], {gen.draw_boolean()})"
    ),
    "pack": lambda gen: (
        f"ds.map(make_sequence).pack({gen.randint(2, 7)}, drop_remainder={gen.draw_boolean()})"
    ),
    "pack first fit": lambda gen: (
        f"ds.map(make_sequence).pack({gen.randint(3, 7)}, 'first_fit', bins={gen.draw_size()})"
    ),
    "flat_map": lambda gen: f"ds.flat_map({gen.draw_inner_function()})",
    "interleave": _draw_interleave,
    "shuffle": _draw_shuffle,
    "shuffle buffer": lambda gen: _draw_shuffle(gen, f"{gen.randint(1, 6)}, "),
    "shard": _draw_shard,
    "split": lambda gen: (
        f"ds.split([0.5, 0.3, 0.2], seed={gen.randrange(3)})[{gen.pick(0, 0, 1, 2)}]"
    ),
    "prefetch": lambda gen: (
        f"ds.prefetch({gen.pick(gen.draw_size(), 'vary_by_build(1, 5)', 'max_bytes=1', '')})"
    ),
    "prefetch thread": lambda gen: (
        f"ds.prefetch({gen.draw_size()}, thread={gen.pick(True, 'vary_by_build(True, False)')})"
    ),
    "cache": lambda gen: "ds.cache()",
    "cache on disk": lambda gen: f"ds.cache(get_directory({gen.getrandbits(32)}))",
    "throttle": lambda gen: "ds.throttle(1e9)",
    "ignore_errors": lambda gen: (
        f"ds.ignore_errors({gen.pick('', 'ValueError, ', 'ap.LateError, ')}deterministic=True)"
    ),
    "ignore_errors reported": lambda gen: (
        f"ds.ignore_errors(on_error={gen.draw_delay('lambda *_: 0')})"
    ),
    "ensure_spec": lambda gen: "ds.apply(lambda inner: inner.ensure_spec(inner.element_spec))",
    "progress": lambda gen: "ds.progress(disable=True)",
    "zip": lambda gen: f"ap.zip({gen.draw_inputs()[0]})",
    "zip with count": lambda gen: gen.pick("ap.zip(ds, ap.count(5))", "ap.zip(ap.count(5), ds)"),
    "merge": lambda gen: f"ap.merge({gen.draw_inputs()[0]})",
    "merge sorted": lambda gen: (
        f"ap.merge({gen.draw_inputs()[0]}, order_by={gen.draw_function('to_integer')}"
        f"{gen.draw_optional(', idle_timeout=60', 0.3)})"
    ),
    "join_asof": lambda gen: (
        f"ap.join_asof(ds, {gen.draw_dataset()}, time={gen.draw_function('to_integer')}, "
        f"tolerance={gen.pick(None, 0, 2)}{gen.draw_optional(', key=lambda e: to_integer(e) % 2')})"
    ),
    "tee": lambda gen: (
        f"ap.{gen.pick('zip', 'merge')}(*ds.tee({gen.pick(2, 3)}, max_buffer={gen.draw_size()}))"
    ),
    "prefetch drop_oldest": lambda gen: (
        f"ds.prefetch({model.MAX_OUTCOMES + 1}, overflow='drop_oldest')"
    ),
    "mix": _draw_mix,
    "choose": _draw_choose,
}
"""Keyed like `SOURCES`. In the code, `ds` is the input of the step."""


def _select_variants(table, words):
    names = [name for word in words.split() for name in table if name.split()[0] == word]
    return [name for name in names if name != "map cached"]  # It needs a directory.


_INDEXED = ["range", "from_dataframe", "from_iterable list", "from_arrays", "from_arrays", "count"]
_INDEXED += ["read_jsonl indexed", "read_parquet indexed"]
_IN_MEMORY = [name for name in SOURCES if not name.startswith(("read_", "list_"))]
_THREADLESS_STEPS = [
    name for name in STEPS if name not in ("prefetch thread", "cache on disk", "map cached")
]
_INDEXED_STEPS = "take skip shard shuffle split zip enumerate concatenate repeat"

PROFILES = {
    "anything in memory": (
        _IN_MEMORY,
        [*_THREADLESS_STEPS, *["map", "map failing", "prefetch"] * 3],
    ),
    "arrays": (
        ["from_arrays", "from_arrays", "range"],
        [
            *_select_variants(STEPS, _INDEXED_STEPS),
            *["batch", "window", "batch mutated", "unbatch"] * 2,
        ],
    ),
    "indexed": (
        _INDEXED,
        [
            *_select_variants(STEPS, _INDEXED_STEPS + " map random_map starmap"),
            "shuffle",
            "map failing",
        ],
    ),
    "workers": (
        _IN_MEMORY,
        [
            *_select_variants(STEPS, "map merge interleave interleave flat_map take zip repeat"),
            *[
                "map",
                "prefetch",
                "prefetch",
                "batch with long max_wait",
                "batch with expiring max_wait",
                "ignore_errors",
            ],
        ],
    ),
    "files and threads": (list(SOURCES), [*STEPS, *["prefetch thread", "cache on disk"] * 3]),
}
"""Subsets of sources and steps. Fast paths and races need long chains of related steps."""
_PROFILE_WEIGHTS = [6, 2, 3, 4, 1]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    code: str
    model: model.Model

    @classmethod
    def create(cls, source, gen):
        code = SOURCES[source](gen)
        return cls(code, model.evaluate(code, x=3))

    def append_step(self, step, gen):
        """Append `step`, unless the model cannot predict the result."""
        code = STEPS[step](gen)
        if self._is_unsupported(step, code, gen):
            return self
        try:
            extended = model.evaluate(code, ds=self.model, x=3)
            extended.evaluate_epoch((gen.epoch,))
        except model.UnspecifiedError:
            return self
        return Pipeline(_DS.sub(lambda _: self.code, code), extended)

    def _is_unsupported(self, step, code, gen):
        # A queue can be read only once.
        rereads_queue = step.startswith("repeat") and "from_queue" in self.code
        # After these operators, a stage draws different random numbers than the model's probe.
        differs_from_probe = (
            step == "random_map" and re.search("random_map|shard", self.code)
        ) or (".shard(" in self.code and re.search(r"\.shuffle\(.*seed=\d", code))
        fails_validation = (
            (step == "split" and re.search(r"\.repeat\(|random_map|ap\.mix\(", self.code))
            or (".skip(" in code and _VARIES_BY_EPOCH.search(self.code))
            or (_NONDETERMINISTIC.search(self.code) and _PARTITIONS.search(code))
            or (step == "shuffle" and not self.model.indexed and not self._can_be_permuted())
        )
        # Each inner dataset would need a separate directory.
        shares_cache = step == "cache on disk" and gen.is_inner
        return rereads_queue or differs_from_probe or fails_validation or shares_cache

    def _can_be_permuted(self):
        """Return whether aiopipe offers random access here, although it is not guaranteed."""
        if re.search("create_file|get_directory", self.code):
            return False
        ds = PipelineBuilder(f"(lambda x: {self.code})(3)", None).build()
        try:
            ds.shuffle()
        except ValueError:
            return False
        return True


_DS = re.compile(r"\bds\b")
_NONDETERMINISTIC = re.compile(
    "seed=None|ordered=False|merge|drop_oldest|max_wait|on_error|watch|idle_timeout"
)
_VARIES_BY_EPOCH = re.compile(r"ap\.mix\(|random_map")
_PARTITIONS = re.compile(r"\.(skip|shard|split)\(")


@dataclasses.dataclass(frozen=True)
class Case:
    code: str
    epoch: int
    schedule_seed: int
    """Seeds the `PipelineRunner`."""


def _generate_case(seed, step_mask):
    """Generate a case. `step_mask` has one bit for each of eight candidate steps."""
    rng = random.Random(seed)
    profile = rng.choices(list(PROFILES), _PROFILE_WEIGHTS)[0]
    sources, steps = PROFILES[profile]
    epoch = rng.choice([0, 0, 1])
    pipeline = Pipeline.create(rng.choice(sources), CodeGenerator(rng.random(), profile, epoch))
    for bit in range(8):
        step = rng.choice(steps)
        arguments = rng.random()
        if step_mask >> bit & 1:
            pipeline = pipeline.append_step(step, CodeGenerator(arguments, profile, epoch))
    return Case(pipeline.code, epoch, rng.getrandbits(32))


cases = st.builds(_generate_case, st.binary(min_size=8, max_size=8), st.integers(1, 255))
