"""Recognizes the variables and the hosts that belong to a model provider. The worker uses this too."""

import os
import re
from urllib.parse import urlsplit

_PROVIDERS = (
    "openai|azure(_openai|_ai)?(?=_api)|azure_openai|anthropic|gemini|google(?=_api_key)|groq|openrouter|cohere|co"
    "|mistral|xai|together(ai)?|fireworks(_ai)?|deepseek|deepinfra|cerebras|perplexity(ai)?|ollama|vllm|litellm"
    "|llm|model"
)
MODEL_KEY = re.compile(rf"(\w+_)?({_PROVIDERS})(_api)?_(key|auth_token)|aws_bearer_token_bedrock", re.I)
MODEL_URL = re.compile(rf"({_PROVIDERS})(_api)?_(base(_url)?|url|endpoint|host)", re.I)
PROVIDER_HOST = re.compile(
    r"(^|\.)(openai\.(azure\.)?com|ai\.azure\.com|anthropic\.com|(groq|cohere|deepseek|deepinfra)\.com"
    r"|(openrouter|cohere|mistral|x|fireworks|cerebras|perplexity)\.ai|together\.(ai|xyz))$"
    r"|(generativelanguage|aiplatform)\.googleapis\.com$|^bedrock-runtime\."
)
# The OpenAI-compatible endpoint of each provider that a proposer may name
PROVIDER_URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "groq": "https://api.groq.com/openai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "xai": "https://api.x.ai/v1",
}


def is_model_host(host: str) -> bool:
    """Tell whether a host is a known provider's, or is in a variable such as `OPENAI_BASE_URL`."""
    named = (os.environ.get(name, "") for name in os.environ if MODEL_URL.fullmatch(name))
    return bool(PROVIDER_HOST.search(host)) or any(host == host_of(url) for url in named)


def host_of(url: str) -> str:
    """Return a URL's host, with its port unless that is the usual one. A malformed URL has none."""
    try:
        return re.sub(r"^.*@|:(80|443)$", "", urlsplit(url if "//" in url else f"//{url}").netloc).lower()
    except ValueError:
        return ""
