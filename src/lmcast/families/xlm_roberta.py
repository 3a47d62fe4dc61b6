"""XLM-RoBERTa, which is a BERT with a multilingual SentencePiece tokenizer."""

from dataclasses import replace

from lmcast.families import bert
from lmcast.sources.tokenizer.classes import AutoTokenizerRule

_TOKENIZER = AutoTokenizerRule("XLMRobertaTokenizer")

# GGUF stores it as a BERT.
TEXT = replace(bert.TEXT, model_types=("xlm-roberta",), gguf=None, tokenizer=_TOKENIZER)
