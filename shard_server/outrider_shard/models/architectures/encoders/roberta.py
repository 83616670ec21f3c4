"""RoBERTa, and its copies in other languages."""

from typing import Any

from outrider_shard.layers.encoder.head import ClassificationHead
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures.encoders.bert import BertModel, tanh_head


class RobertaModel(BertModel):
    """A BERT whose positions count from after the padding token's id."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(config, build, "roberta", int(config.pad_token_id))

    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead:
        return tanh_head(config, build.at("classifier.dense"), build.at("classifier.out_proj"))


XLMRobertaModel = CamembertModel = RobertaModel
