"""The adapters in host memory. The router says which there should be."""

import logging
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.lora.base_model import check_family
from outrider_shard.lora.files import AdapterFiles, read_adapter, read_config
from outrider_shard.lora.layers import LoRALayers, PreparedAdapter
from outrider_shard.lora.sources import fetch_adapter, fetch_from

log = logging.getLogger(__name__)


class AdapterStore:
    """Reads adapters and slices them for the model, and keeps those that are in use."""

    def __init__(
        self,
        lora_layers: LoRALayers,
        model_config: dict[str, Any],
        places: Sequence[str],
        first: Sequence[LoRASource],
    ) -> None:
        self.lora_layers = lora_layers
        self._model_config = model_config
        self.listed: list[pb.Adapter] = []
        # By digest. It is replaced, and never changed in use.
        self.prepared: dict[str, PreparedAdapter] = {}
        self._places = places
        self._first_sources = {named.source for named in first}
        self._changing = threading.Lock()

    def add_first(self, named: LoRASource, files: AdapterFiles) -> None:
        self.prepared[files.digest] = self.lora_layers.prepare(files)
        self.listed.append(pb.Adapter(name=named.name, source=named.source, digest=files.digest))

    def set(self, wanted: Iterable[pb.Adapter]) -> list[pb.Adapter]:
        """As `SetAdapters`."""
        with self._changing:
            prepared: dict[str, PreparedAdapter] = {}
            found = [self._obtain(adapter, prepared) for adapter in wanted]
            listed = [one for one in found if not one.HasField("error")]
            self.prepared, self.listed = prepared, listed
            return found

    def _obtain(self, request: pb.Adapter, prepared: dict[str, PreparedAdapter]) -> pb.Adapter:
        source, digest = request.source, request.digest
        try:
            if digest in self.prepared:
                prepared[digest] = self.prepared[digest]
            elif digest not in prepared:
                if is_operators := bool(digest) and source in self._first_sources:
                    folder = fetch_adapter(source)
                else:
                    folder, source = fetch_from(self._places, source)
                config = read_config(folder)
                # A client must learn nothing of the folder that its adapter names as the base.
                check_family(config, self._model_config, reads_base=is_operators)
                files = read_adapter(folder, config, self.lora_layers.check)
                if digest not in ("", files.digest):
                    raise StartupError("its files have changed")
                digest = files.digest
                prepared[digest] = self.prepared.get(digest) or self.lora_layers.prepare(files)
        except StartupError as error:
            return pb.Adapter(name=request.name, error=error.message)
        except Exception as error:  # such as a lack of memory
            log.exception("an adapter failed to load")
            return pb.Adapter(name=request.name, error=f"{type(error).__name__}: {error}")
        return pb.Adapter(name=request.name, source=source, digest=digest)
