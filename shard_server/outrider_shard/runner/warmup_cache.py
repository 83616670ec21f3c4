"""What a warm-up leaves in files, so that the shard which replaces this one is ready sooner."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from outrider_proto import generate_pb2 as pb
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.grammar import GrammarProcessor

_VOCABULARY = "vocabulary"

log = logging.getLogger(__name__)


class WarmupCache:
    """Keeps the step timings and the grammars' vocabulary. Without a folder, it keeps nothing.

    The folder belongs to one replica of one launcher, so the flags and the devices do not change.
    """

    def __init__(self, folder: Path | None = None, local_ranks: int = 1) -> None:
        self._folder = folder
        self._local_ranks = local_ranks
        self._prepared: tuple[pb.GrammarVocabulary, GrammarProcessor] | None = None

    def prepare_grammars(self) -> None:
        """Builds now what `grammars` will return if the vocabulary stays. It uses no device."""
        if content := self._read(_VOCABULARY):
            vocabulary = pb.GrammarVocabulary.FromString(content)
            self._prepared = (vocabulary, GrammarProcessor(vocabulary, self._local_ranks))
            self._prepared[1].load_vocabulary()

    def grammars(self, vocabulary: pb.GrammarVocabulary) -> GrammarProcessor:
        prepared, self._prepared = self._prepared, None
        if prepared and prepared[0] == vocabulary:
            return prepared[1]
        return GrammarProcessor(vocabulary, self._local_ranks)

    def timings(self, model: LoadedModel, limits: pb.WarmupRequest) -> pb.WarmupResponse | None:
        """An earlier warm-up's response, of which the costs still hold. Every rank must call it."""
        content = self._read(_timings_name(model, limits))
        # Timed steps have collectives, so all ranks run them or none does.
        is_known = model.ranks.all_reduce_min(int(bool(content)))
        return pb.WarmupResponse.FromString(content) if is_known else None

    def save(
        self, model: LoadedModel, limits: pb.WarmupRequest, response: pb.WarmupResponse
    ) -> None:
        self._write(_timings_name(model, limits), response.SerializeToString())
        if model.ranks.is_output_rank:
            self._write(_VOCABULARY, limits.grammar_vocabulary.SerializeToString())

    def _read(self, name: str) -> bytes:
        with suppress(OSError):
            return (self._folder / name).read_bytes() if self._folder else b""
        return b""

    def _write(self, name: str, content: bytes) -> None:
        if self._folder is None:
            return
        partial = self._folder / f"{name}.new"  # a kill must not leave half a file
        try:
            self._folder.mkdir(exist_ok=True)
            partial.write_bytes(content)
            partial.replace(self._folder / name)
        except OSError as error:
            log.warning("a restart will repeat the whole warm-up: %s", error)
            with suppress(OSError):
                partial.unlink()


def _timings_name(model: LoadedModel, limits: pb.WarmupRequest) -> str:
    """It covers all that the timings depend on, and that can change under one launcher."""
    sizes = {field.name: value for field, value in limits.ListFields() if not field.message_type}
    kernels = (model.backend.name, sorted(model.backend.fast_paths), model.draft_tokens)
    key = repr((model.fingerprint, kernels, sizes)).encode()
    return f"timings-{model.ranks.world_rank}-{hashlib.sha256(key).hexdigest()}"
