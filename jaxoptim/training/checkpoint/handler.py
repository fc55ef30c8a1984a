"""The Orbax handler that writes and reads a `Run`. Import it late: Orbax takes seconds to load."""

import asyncio
import dataclasses
import fnmatch
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxoptim.core import compat
from jaxoptim.training.checkpoint import checksums, paths
from jaxoptim.training.checkpoint.arrays import check_opens, orbax_tree
from jaxoptim.training.checkpoint.contents import Contents
from jaxoptim.training.checkpoint.hosts import Hosts, not_shared
from jaxoptim.training.checkpoint.manifest import MANIFEST, read_manifest, write_manifest
from jaxoptim.training.checkpoint.restoring import restore
from jaxoptim.training.run import Run

_REWRITTEN_AT_COMMIT = "_CHECKPOINT_METADATA"  # It has only times, and a restore never reads it.
_CAN_SKIP_COPY = compat.is_at_least("orbax-checkpoint", "0.12.5")


class RunHandler(ocp.AsyncCheckpointHandler):
    """Writes a run's arrays with Orbax's own handler, and then the manifest beside them."""

    async def async_save(self, directory: epath.Path, args: "RunSave") -> list["_Completion"]:
        """Takes the arrays off the devices. The result finishes the save in the background."""
        contents, hosts = args.contents(), args.hosts or Hosts()
        with hosts.together():
            # A CheckpointManager may create the folder later. Then `_Completion` does this check.
            exists = hosts.share(hosts.count > 1 and hosts.leads and directory.exists())[0]
            if exists and not hosts.eventually(lambda: paths.exists_now(directory)):
                raise not_shared(directory.parent)
            # Orbax refuses an empty tree, and the step helps those who read it without jaxoptim.
            tree = orbax_tree(contents.arrays) | {"step": np.asarray(contents.fields["step"])}
            handler = _array_handler(tree, args.in_background)
            writes = await handler.async_save(directory, args=ocp.args.PyTreeSave(tree))
        return [_Completion(directory, contents.fields, handler, writes, hosts)]

    def save(self, directory: epath.Path, args: "RunSave") -> None:
        """Writes the whole save."""
        with futures.ThreadPoolExecutor(1) as pool:  # A notebook's thread has a loop already.
            (completion,) = pool.submit(asyncio.run, self.async_save(directory, args)).result()
        completion.result()

    def restore(self, directory: epath.Path, args: "RunRestore | None" = None) -> Run:
        """The run that was saved in `directory`."""
        args = args or RunRestore()
        return restore(directory, tx=args.tx, like=args.like, shardings=args.shardings)

    @classmethod
    def typestr(cls) -> str:
        """The name under which Orbax records this handler. It is stored, so it never changes."""
        return "jaxoptim.Run"


@ocp.args.register_with_handler(RunHandler, for_save=True)
@dataclasses.dataclass
class RunSave(ocp.args.CheckpointArgs):
    """What to save.

    Attributes:
        contents: Returns what to write. A manager calls it only at the steps that it saves.
        in_background: Whether the caller continues during the save, and may change the arrays.
        hosts: The processes, if the caller has already begun to talk with them.
    """

    contents: Callable[[], Contents]
    in_background: bool = True
    hosts: Hosts | None = None


@ocp.args.register_with_handler(RunHandler, for_restore=True)
@dataclasses.dataclass
class RunRestore(ocp.args.CheckpointArgs):
    """The keywords of `jaxoptim.restore`."""

    tx: Any = None
    like: Any = None
    shardings: Any = None


@dataclasses.dataclass(frozen=True)
class _Completion:
    """The rest of a save, as an Orbax future. Orbax commits only if `result` returns."""

    directory: epath.Path
    fields: dict[str, Any]
    handler: Any
    writes: list[Any]
    hosts: Hosts

    def result(self, timeout: float | None = None) -> None:
        with self.hosts.together():
            for write in self.writes:
                write.result(timeout)
            own = f"ocdbt.process_{self.hosts.index}"
            names = [f"{own}/{name}" for name in paths.files_under(self.directory / own)]
            shares = self.hosts.share(checksums.seal(self.directory, names))
            if self.hosts.leads:
                self._write_manifest({name: share[name] for share in shares for name in share})

    def _write_manifest(self, files: dict[str, Any]) -> None:
        directory = self.directory
        if not self.hosts.eventually(lambda: set(files) <= set(paths.files_under(directory))):
            raise not_shared(directory.parent)
        self.handler.finalize(_LiteralPath(directory))  # Merges the processes' indexes into one.
        rest = set(paths.files_under(directory)) - {*files, _REWRITTEN_AT_COMMIT}
        files = files | checksums.seal(directory, sorted(rest))
        write_manifest(directory, self.fields | {"files": files})
        paths.sync(directory / MANIFEST)
        paths.sync(directory)
        check_opens(directory, read_manifest(directory).leaves)


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """A path whose own name is never a pattern.

    Orbax finds what each process wrote with `glob`. epath's reads `layers=[64,64]` in the folder's
    name as a pattern and finds nothing, and Orbax then commits a checkpoint without arrays.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in fnmatch.filter(paths.names_in(self), pattern))


def _array_handler(tree: Any, in_background: bool) -> Any:
    """Orbax's handler, set to hold as few copies of the arrays as is safe."""
    in_flight_gb = max(array.nbytes for array in jax.tree.leaves(tree)) // 10**9 + 1
    copying = {"deepcopy_host_arrays": in_background} if _CAN_SKIP_COPY else {}
    handlers = ocp.type_handlers
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,
        save_concurrent_gb=in_flight_gb,
        # Under this limit Orbax reads some arrays late, when a step may have donated them.
        save_device_host_concurrent_gb=None if in_background else in_flight_gb,
        type_handler_registry=handlers.create_type_handler_registry(
            (np.ndarray, handlers.NumpyHandler(**copying)), (jax.Array, handlers.ArrayHandler())
        ),
    )
