"""The APIs, one in each module. Each reads its bodies into a `Task`, and writes its own replies.

None of them needs the web framework, so `lmcast batch` uses them too.
"""

from lmcast.server.apis import (
    anthropic,
    llama_cpp,
    ollama,
    openai_chat,
    openai_text,
    pooling,
    responses,
)
from lmcast.server.apis.base import Body, Json, openai_error
from lmcast.server.errors import ApiError

POST_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": openai_chat.ChatBody,
    "/v1/completions": openai_text.TextBody,
    "/v1/responses": responses.ResponseBody,
    "/v1/messages": anthropic.MessageBody,
    "/v1/messages/count_tokens": anthropic.CountBody,
    "/api/chat": ollama.ChatBody,
    "/api/generate": ollama.GenerateBody,
    "/v1/embeddings": pooling.EmbeddingsBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/v1/reranking", "/rerank"), pooling.RerankBody),
    "/api/embed": pooling.OllamaEmbedBody,
    "/api/embeddings": pooling.OllamaPromptBody,
    "/api/show": ollama.ShowBody,
    "/tokenize": llama_cpp.TokenizeBody,
    "/detokenize": llama_cpp.DetokenizeBody,
}


def error_body(error: ApiError, path: str, has_anthropic_header: bool = False) -> Json:
    """Return an error in the form of the API that a path belongs to."""
    if path.startswith("/api/"):
        return ollama.error_body(error)
    if path.startswith("/v1/messages") or has_anthropic_header:
        return anthropic.error_body(error)
    return openai_error(error)
