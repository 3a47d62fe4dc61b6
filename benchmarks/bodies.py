"""Random requests for each of the server's routes, which the load test and the fuzzer send."""

import base64
import io
import random

from PIL import Image

WORDS = "river stone market winter engine garden letter signal harbour lantern".split()  # noqa: SIM905

# The text with which a whole stream ends, for each route that generates.
STREAM_ENDS = {
    "/v1/chat/completions": ("[DONE]",),
    "/v1/completions": ("[DONE]",),
    "/v1/responses": ("event: response.completed", "event: response.incomplete"),
    "/v1/messages": ("event: message_stop",),
    "/api/chat": ('"done":true',),
    "/api/generate": ('"done":true',),
}
QUERIES = "/v1/messages/count_tokens", "/api/show", "/tokenize", "/detokenize"
# The routes that pool, each with the task of the model that it needs.
POOLING = {"/v1/embeddings": "embed", "/api/embed": "embed", "/api/embeddings": "embed"}
POOLING |= {"/v1/rerank": "rerank"}


def is_whole_stream(path: str, text: str) -> bool:
    return any(end in text for end in STREAM_ENDS[path]) and 'data: {"error"' not in text


def random_body(path: str, rng: random.Random, model: str, has_images: bool = False) -> dict:
    """Return a valid body, with one of four system prompts and one of its API's features."""

    def words(longest: int, source: random.Random = rng) -> str:
        return " ".join(source.choices(WORDS, k=source.randint(1, longest)))

    system, question, limit = (
        words(300, random.Random(rng.randrange(4))),
        words(100),
        rng.randint(1, 120),
    )
    schema = {"type": "object", "properties": {words(3): {"type": "string"}}}
    name, image = rng.choice(WORDS), _image(rng) if has_images and rng.random() < 0.3 else None
    function, format = (
        {"name": name, "parameters": schema},
        {"type": "json_schema", "schema": schema},
    )
    called, url = rng.random() < 0.3, f"data:image/png;base64,{image}"
    asked = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    sampled = [{}, {"seed": 1, "stop": "."}, {"grammar": 'root ::= [a-z]+ ("," root)?'}]
    options = {"options": {"num_predict": limit, "seed": 1, "stop": ["."]}}
    match path:
        case "/v1/chat/completions":
            if image:
                asked.append(
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
                )
            if called:
                call = {
                    "id": "a",
                    "type": "function",
                    "function": {"name": name, "arguments": "{}"},
                }
                asked.append(
                    {"role": "assistant", "reasoning_content": "So.", "tool_calls": [call]}
                )
                asked.append({"role": "tool", "tool_call_id": "a", "content": words(9)})
            body = {"messages": asked, "max_tokens": limit}
            tools = [{"type": "function", "function": function}]
            features = [
                *sampled,
                {"n": 2, "logprobs": True, "top_logprobs": 3, "logit_bias": {"7": 1}},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
                {"tools": tools, "tool_choice": rng.choice(["auto", "required"])},
                {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            ]
        case "/v1/completions":
            body = {"prompt": rng.choice([system + question, [[5, 6], [7]]]), "max_tokens": limit}
            features = [*sampled, {"n": 2, "echo": True, "logprobs": 2}, {"json_schema": schema}]
        case "/v1/responses":
            items: list[dict] = asked[1:]
            if image:
                items.append(
                    {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
                )
            if called:
                items.append(
                    {"type": "function_call", "call_id": "a", "name": name, "arguments": "{}"}
                )
                items.append({"type": "function_call_output", "call_id": "a", "output": words(9)})
            body = {"instructions": system, "input": items, "max_output_tokens": limit}
            tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}]
            tools.append({"type": "function", **function})
            features = [
                *sampled,
                {"text": {"format": format}},
                {"tools": tools, "tool_choice": "required"},
            ]
        case "/v1/messages" | "/v1/messages/count_tokens":
            messages: list[dict] = asked[1:]
            if image:
                source = {"type": "base64", "media_type": "image/png", "data": image}
                messages.append({"role": "user", "content": [{"type": "image", "source": source}]})
            if called:
                use = {"type": "tool_use", "id": "a", "name": name, "input": {}}
                result = {"type": "tool_result", "tool_use_id": "a", "content": words(9)}
                messages += [
                    {"role": "assistant", "content": [use]},
                    {"role": "user", "content": [result]},
                ]
            body = {"system": system, "messages": messages, "max_tokens": limit}
            features = [
                {"stop_sequences": ["."], "thinking": {"type": "enabled", "budget_tokens": 9}},
                {"messages": [*messages, {"role": "assistant", "content": "The"}]},
                {"output_config": {"format": format}},
                {"tools": [{"name": name, "input_schema": schema}], "tool_choice": {"type": "any"}},
            ]
        case "/api/chat":
            asked[-1] |= {"images": [image]} if image else {}
            body = {"messages": asked, **options}
            features = [{"think": False}, {"format": schema}, {"tools": [{"function": function}]}]
        case "/api/generate":
            body = {"prompt": question, **options}
            features = [{"system": system, "logprobs": True}, {"format": "json"}, {"raw": True}]
        case "/v1/embeddings" | "/api/embed":
            body = {"input": rng.choice([words(5), [words(5), ""], [5, 6], [[5, 6], [7]]])}
            features = [
                {},
                {"dimensions": 9},
                {"encoding_format": "base64", "prompt_name": "query"},
            ]
            features.append({"input": [question] * limit, "truncate": True})
        case "/api/embeddings":
            body, features = {"prompt": question}, [{}]
        case "/v1/rerank":
            body = {"query": words(3), "documents": [words(5), {"text": words(5)}]}
            features = [{}, {"top_n": 1, "return_documents": True}, {"max_tokens_per_doc": 4}]
            features.append({"documents": [question] * limit, "truncate": True})
        case "/tokenize":
            body, features = (
                {"content": question},
                [{}, {"with_pieces": True, "parse_special": False}],
            )
        case _:
            body, features = {"tokens": [5, 6, 7]}, [{}]
    return {"model": model, **body, **rng.choice(features)}


def _image(rng: random.Random) -> str:
    Image.frombytes("RGB", (20, 10), rng.randbytes(600)).save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()
