"""XLM-RoBERTa, which is a RoBERTa with a multilingual SentencePiece tokenizer."""

from dataclasses import replace

from lmcast.families import roberta
from lmcast.sources.tokenizer.classes import AutoTokenizerRule

_TOKENIZER = AutoTokenizerRule("XLMRobertaTokenizer")

TEXT = replace(roberta.TEXT, model_types=("xlm-roberta",), tokenizer=_TOKENIZER)
