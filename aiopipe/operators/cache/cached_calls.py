"""The calls of one map stage through a `CallCache`: function identity, request digests and hits.

The digests are a stored format. An error of the cache is fatal to the stream: as an element's error
it could be ignored, after each call had been paid for.
"""

import contextlib
import hashlib
import json
import logging
import types
import weakref
from collections.abc import Callable
from typing import Any

import msgpack

from aiopipe.checkpoint.codecs.core import Encoder, EncodingError, decode
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.introspection import get_function_name
from aiopipe.core.notifier import Notifier, get_running_loop_or_none
from aiopipe.core.runtime import Runtime
from aiopipe.elements.failure import Failure
from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.registry import encodings_by_class
from aiopipe.errors import CheckpointError
from aiopipe.execution.call_policy import CallSteps
from aiopipe.execution.work_item import UNSET
from aiopipe.operators.cache.call_cache import CallCache
from aiopipe.operators.cache.fingerprint.functions import (
    FunctionFingerprint,
    find_changed_component,
    fingerprint_function,
    hash_data,
)
from aiopipe.operators.cache.result_store import DIGEST_SIZE, ResultStore

_LOGGER = logging.getLogger("aiopipe")

_calls_in_flight: dict[tuple[object, object, bytes], Notifier] = {}
"""By event loop, path and digest. A call on another loop might be blocked by its waiter."""


class _FunctionIdentity:
    """A function's fingerprint before its first call, which its own counters must not change."""

    def __init__(self, fingerprint: FunctionFingerprint) -> None:
        self.initial = fingerprint
        self.latest = fingerprint
        """The fingerprint after the latest stage that called the function."""
        self.runtimes = weakref.WeakSet[Runtime]()
        """The iterators that use this identity, in all of their passes and inner datasets."""


_identities: dict[tuple[int, object], _FunctionIdentity] = {}
"""By the id of a function, or by the owner's id and the function of a bound method."""


def _get_identity(fn: Any, runtime: Runtime) -> _FunctionIdentity:
    """Return the identity of `fn`. It changes only if `fn` is edited between two iterators."""
    is_method = isinstance(fn, types.MethodType)  # Each attribute access creates a new one.
    owner = fn.__self__ if is_method else fn
    key = (id(owner), fn.__func__ if is_method else None)
    identity = _identities.get(key)
    if identity and runtime in identity.runtimes:
        return identity
    fingerprint = fingerprint_function(fn)
    if identity is None:
        identity = _FunctionIdentity(fingerprint)
        with contextlib.suppress(TypeError):  # Without a weak reference, the id could be reused.
            weakref.finalize(owner, _identities.pop, key, None)
            _identities[key] = identity
    elif find_changed_component(fingerprint, [identity.initial, identity.latest]):
        identity = _identities[key] = _FunctionIdentity(fingerprint)
    identity.runtimes.add(runtime)
    return identity


class CachedCalls:
    """The `ResultCache` of a stage of the operator `operator_name`. The stage must close it."""

    def __init__(
        self,
        cache: CallCache,
        fn: Any,
        operator_name: str,
        get_element: Callable[[Any], Any],
        runtime: Runtime,
    ) -> None:
        self._runtime = runtime
        self._fn = fn
        self._key = cache.key
        self._get_element = get_element
        self._name = get_function_name(fn)
        self._has_called = False
        self._identity: _FunctionIdentity | None = None
        self._packers: list[Callable[[Any], bytes]] = []  # A packer is not thread-safe.
        self._store = ResultStore(cache.path)
        try:
            if cache.version is None:
                self._identity = _get_identity(fn, runtime)
                self._log_change(self._identity.initial)
                key_fingerprint = self._key and fingerprint_function(self._key)
                description: list[object] = [self._identity.initial, key_fingerprint]
            else:
                description = [self._name, cache.version]
        except BaseException:
            self.close()
            raise
        prefix = hash_data([operator_name, description]).encode()
        self._copy_hasher = hashlib.blake2s(prefix, digest_size=DIGEST_SIZE).copy

    def close(self) -> None:
        self._store.close()
        # An abandoned iterator may be finalized after an edit, which must not count as its own.
        if self._identity and self._has_called and not self._runtime.dropped:
            self._identity.latest = fingerprint_function(self._fn)

    def look_up_result(self, argument: Any) -> Any:
        try:
            return self._read_result(self._compute_digest(argument))
        except Exception, FatalStreamError:  # `generate_steps` reports it in order.
            return UNSET

    def generate_steps(self, argument: Any, call_steps: CallSteps) -> CallSteps:
        try:
            digest = self._compute_digest(argument)
        except Exception as error:  # It is from the user's `key`.
            return Failure(error)
        call_key = (get_running_loop_or_none() or self, self._store.path, digest)
        while notifier := _calls_in_flight.get(call_key):
            yield notifier.wait_until(lambda: _calls_in_flight.get(call_key) is not notifier)
        result = self._read_result(digest)
        if result is not UNSET:
            return result
        self._has_called = True
        _calls_in_flight[call_key] = Notifier()
        try:
            outcome = yield from call_steps
            if type(outcome) is not Failure:
                self._write_result(digest, outcome)
            return outcome
        finally:
            _calls_in_flight.pop(call_key).notify_all()

    def _compute_digest(self, argument: Any) -> bytes:
        request = self._key(self._get_element(argument)) if self._key else argument
        try:
            pack = self._packers.pop()
        except IndexError:
            pack = _create_request_packer()
        hasher = self._copy_hasher()
        try:
            hasher.update(pack(request))
        except (CheckpointError, ValueError, RecursionError) as error:
            message = f"cannot identify a request of {self._name}: {error}; or pass key="
            raise _create_fatal_error(message) from None
        self._packers.append(pack)
        return hasher.digest()

    def _read_result(self, digest: bytes) -> Any:
        try:
            packed_result = self._store.read_result(digest)
        except Exception as error:
            raise FatalStreamError(Failure(error)) from None
        if packed_result is None:
            return UNSET
        try:
            return decode(msgpack.unpackb(packed_result))
        except Exception as error:
            raise _create_fatal_error(f"cannot read a result of {self._name}: {error}") from None

    def _write_result(self, digest: bytes, result: Any) -> None:
        try:
            self._store.write_result(digest, msgpack.packb(Encoder().encode(result)))
        except EncodingError as error:
            raise _create_fatal_error(f"cannot store a result of {self._name}: {error}") from None
        except Exception as error:
            raise FatalStreamError(Failure(error)) from None

    def _log_change(self, fingerprint: FunctionFingerprint) -> None:
        previous = self._store.replace_fingerprint(self._name, json.dumps(fingerprint))
        if previous and (component := find_changed_component(fingerprint, [json.loads(previous)])):
            _LOGGER.warning(
                "CallCache: %s, used by %s, has changed since it last used %s, so the results of "
                "that run are misses (with version=, that string identifies the function)",
                component,
                self._name,
                self._store.path,
            )


def _create_fatal_error(message: str) -> FatalStreamError:
    return FatalStreamError(Failure(CheckpointError(f"CallCache: {message}")))


def _create_request_packer() -> Callable[[Any], bytes]:
    """Return a function whose output is equal in every process, and preserves exact types."""
    packer = msgpack.Packer(
        default=_encode_request_part,
        strict_types=True,
        unicode_errors="surrogatepass",
        buf_size=256,
    )
    return packer.pack  # type: ignore[no-any-return]


def _encode_request_part(value: Any) -> msgpack.ExtType:
    """Encode a value that msgpack cannot store natively. It is never decoded."""
    cls = type(value)
    pack = _create_request_packer()
    if cls is int:
        parts: list[Any] = ["int", hex(value)]
    elif cls is set or cls is frozenset:  # Their order differs between processes.
        parts = [cls.__name__, sorted(map(pack, value))]
    elif is_record(cls) and (
        cls not in encodings_by_class or encodings_by_class[cls].encode is get_attributes
    ):
        parts = ["record", cls.__qualname__, get_attributes(value)]
    else:
        parts = list(Encoder().encode_tagged(value))
    return msgpack.ExtType(0, pack(parts))
