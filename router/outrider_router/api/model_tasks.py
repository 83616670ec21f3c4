"""What the served model can do, and the paths that offer each of those tasks."""

from collections.abc import Collection
from enum import StrEnum

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError


class Task(StrEnum):
    """As /info names them. A model's first is what it was made for."""

    GENERATE = "generate"
    EMBED = "embed"
    SCORE = "score"  # how well a document fits a query
    CLASSIFY = "classify"
    TRANSCRIBE = "transcribe"


PATHS = {
    Task.GENERATE: (
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
        *("/generate", "/generate_stream"),
    ),
    Task.EMBED: ("/v1/embeddings", "/embed", "/similarity"),
    Task.SCORE: ("/rerank", "/v1/rerank", "/v2/rerank", "/score"),
    Task.CLASSIFY: ("/classify", "/predict"),
    Task.TRANSCRIBE: ("/v1/audio/transcriptions", "/v1/audio/translations"),
}


def model_tasks(info: pb.InfoResponse) -> tuple[Task, ...]:
    if info.encoder.audio_samples:
        return (Task.TRANSCRIBE,)
    if not info.HasField("pooling"):
        return (Task.GENERATE,)
    if info.pooling.task == pb.PoolingInfo.TASK_EMBED:
        return Task.EMBED, Task.SCORE
    return (Task.SCORE, Task.CLASSIFY) if info.pooling.output_size == 1 else (Task.CLASSIFY,)


def unserved_error(tasks: Collection[Task]) -> InvalidRequestError:
    """For a request that needs a task which is not among the model's."""
    paths = ", ".join(path for task in tasks for path in PATHS[task])
    return InvalidRequestError(f"this model cannot serve that request; it serves POST {paths}")
