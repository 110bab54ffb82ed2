"""All the work on a graph's weights, which holds the GIL, as calls that a child can make."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.model import graph
from amr_trt.model.clues import Clues
from amr_trt.model.description import EngineFacts
from amr_trt.model.fetch import MAX_MODEL_BYTES, checked_sha256

# From a checkpoint, and the input's height and width. It pickles.
BuildGraph = Callable[[Path, int, int], onnx.ModelProto]


@dataclass(frozen=True)
class GraphSummary:
    """`weights` has the hash of each other file that holds weights, by the graph's name for it."""

    facts: EngineFacts
    clues: Clues
    graph_sha256: str
    quantized: bool = False
    grey: bool = False
    weights: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GraphFile:
    """With a `sha256`, no byte that it does not vouch for gets into the graph."""

    path: Path
    size: tuple[int, int] | None
    build: BuildGraph | None  # For a checkpoint.
    sha256: str = ""
    takes_picture: bool = True

    def summary(self) -> GraphSummary:
        proto, files = self._read()
        metadata = graph.metadata(proto)
        return GraphSummary(
            EngineFacts(*graph.input_of(proto), graph.output_shapes(proto), metadata),
            Clues(
                metadata,
                graph.operators(proto),
                graph.last_operators(proto),
                graph.stem_px(proto),
                graph.ranked_classes(proto),
            ),
            hashlib.sha256(proto.SerializeToString()).hexdigest(),
            graph.is_quantized(proto),
            graph.takes_grey(proto),
            {name: checked_sha256(self.path.parent / name) for name in files},
        )

    def serialized(self, graph_sha256: str) -> bytes:
        """Read again, since holding the weights would cost a robot's memory."""
        content: bytes = self._read()[0].SerializeToString()
        self._check(hashlib.sha256(content).hexdigest(), graph_sha256)
        return content

    def _read(self) -> tuple[onnx.ModelProto, list[str]]:
        """The static graph, and the other files that its weights came from."""
        if self.build and self.size:
            proto = self.build(self.path, self.size[1], self.size[0])
            if self.sha256:
                self._check(sha256_of(self.path), self.sha256)
            return proto, []
        proto = self._parse()
        files = sorted(set(_external_files(proto)))
        if files:
            self._load_weights(proto, files)
        if not self.takes_picture:
            return graph.checked_static(proto, self.path), files
        return graph.make_static(proto, self.path, self.size), files

    def _parse(self) -> onnx.ModelProto:
        try:
            content = self.path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Restore it.") from None
        if self.sha256:
            self._check(hashlib.sha256(content).hexdigest(), self.sha256)
        try:
            return onnx.load_model_from_string(content)
        except Exception as error:  # Each of Protobuf's implementations has its own.
            raise self._unreadable(error) from None

    def _load_weights(self, proto: onnx.ModelProto, files: list[str]) -> None:
        if self.sha256:
            raise UserError(
                f"{self.path} keeps weights in other files, which the manifest's `sha256` does not "
                "cover. Save it as one file: `onnx.save(onnx.load(OLD), NEW)`."
            )
        try:
            size = sum((self.path.parent / name).stat().st_size for name in files)
            if size + self.path.stat().st_size > MAX_MODEL_BYTES:
                raise ValueError("with its weights, it is over the 2 GiB limit for models")
            onnx.load_external_data_for_model(proto, str(self.path.absolute().parent))
        except Exception as error:  # The checker and the file system each have their own.
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.path} is not a readable ONNX model ({str(error).splitlines()[0][:160]}). "
            "Export or copy it again, with any files that hold its weights."
        )

    def _check(self, found: str, expected: str) -> None:
        if found != expected:
            raise UserError(f"{self.path} changed while it was loading. Start again.")


def _external_files(message: Any) -> Iterator[str]:
    """A tensor can also lie in an attribute, a subgraph or a function."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield {entry.key: entry.value for entry in message.external_data}.get("location", "")
    elif not isinstance(message, onnx.ValueInfoProto):
        for part, value in message.ListFields():
            if part.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from _external_files(inner)
