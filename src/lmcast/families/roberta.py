"""RoBERTa, which is a BERT with a byte-level tokenizer."""

from dataclasses import replace

from lmcast.families import bert
from lmcast.sources.tokenizer.classes import AutoTokenizerRule

# GGUF stores it as a BERT.
TEXT = replace(
    bert.TEXT, model_types=("roberta",), gguf=None, tokenizer=AutoTokenizerRule("RobertaTokenizer")
)
