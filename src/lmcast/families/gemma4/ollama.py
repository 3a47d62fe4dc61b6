"""Repairs Ollama's files of Gemma 4, which misname the tokenizer and may have no chat template."""

from lmcast.families.gemma3.text import correct_tokenizer_style
from lmcast.sources.gguf import OLLAMA_TOWER_PREFIXES
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import Style

# It has turns and thoughts, and leaves tools to be explained in the system message.
_TEMPLATE = r"""{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or enable_thinking %}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') }}
    {{- (messages[0].content | trim if has_system else '') ~ '<turn|>\n' }}
{%- endif %}
{%- set turns = messages[1:] if has_system else messages %}
{%- for message in turns %}
    {{- '<|turn>' ~ ('model' if message.role == 'assistant' else message.role) ~ '\n' }}
    {%- if message.reasoning_content and 'user' not in turns[loop.index:] | map(attribute='role') %}
        {{- '<|channel>thought\n' ~ message.reasoning_content ~ '\n<channel|>' }}
    {%- endif %}
    {{- message.content | trim ~ '<turn|>\n' }}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt else '' }}"""

# The models without per-layer embeddings answer at once only after an empty thought.
_EMPTY_THOUGHT = r"""
{{- '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking else '' }}"""


def correct(file: File) -> File:
    """Return a file of any converter's as llama.cpp's would have written it."""
    file = file.renamed({r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"})
    has_merges = bool(file.get_list("tokenizer.ggml.merges", str, []))
    is_misnamed = has_merges and file.get("tokenizer.ggml.model", str, "") == Style.SENTENCEPIECE
    defaults: dict[str, object] = {
        "gemma4.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    if is_misnamed or any(name.startswith(OLLAMA_TOWER_PREFIXES) for name in file.tensors):
        is_small = file.get("gemma4.embedding_length_per_layer_input", int, 0)
        defaults["tokenizer.chat_template"] = _TEMPLATE + ("" if is_small else _EMPTY_THOUGHT)
    changes = {"tokenizer.ggml.model": Style.BYTE_FALLBACK.value} if is_misnamed else {}
    return correct_tokenizer_style(file.amended(defaults, changes))
