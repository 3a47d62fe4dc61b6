"""RoBERTa, which is a BERT with a byte-level tokenizer."""

from dataclasses import replace

from lmcast.families import bert
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class RobertaConfig(bert.BertConfig):
    """The config of a RoBERTa, whose vocabulary has another default size."""

    default_sizes = bert.BertConfig.default_sizes._replace(vocab_size=50_265)


_TOKENIZER = AutoTokenizerRule("RobertaTokenizer")

# GGUF stores it as a BERT.
TEXT = replace(
    bert.TEXT, model_types=("roberta",), config=RobertaConfig, gguf=None, tokenizer=_TOKENIZER
)
