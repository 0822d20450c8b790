"""Where the proposer is called, and with which key."""

import re
from dataclasses import dataclass, field

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.rollouts import model_endpoints
from synth_deploy.runtime.slot.model_names import PROVIDER_URLS, host_of
from synth_deploy.search.request import Model, SessionRequest
from synth_deploy.search.variables import Variables, variable


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key: str = field(repr=False)
    options: Json = field(default_factory=dict)
    """Sent with each call, such as `max_tokens` or `reasoning_effort`."""


def find_endpoint(request: SessionRequest, variable: Variables = variable) -> Endpoint:
    """Choose the proposer's URL and key. A key that was given with a base URL goes to no other host."""
    policy, proposer = request.policy, request.proposer
    model = proposer or policy
    if request.proposes_in_task:
        raise SessionError(
            "The script's own proposer has no endpoint.", hint="Name one with --proposer-model."
        )
    # The policy's options are for the task's short answers, and would cut a prompt off.
    options = dict((proposer and proposer.model_extra) or {})
    is_key_named = bool(options.pop("api_key_env", None))
    name, openai_url = key_variable(model), variable("OPENAI_BASE_URL")

    if proposer and proposer.base_url:
        is_for_another_host = name == "OPENAI_API_KEY" and host_of(openai_url) not in (
            "",
            host_of(proposer.base_url),
        )
        key = "" if is_for_another_host and not is_key_named else variable(name)
        return Endpoint(proposer.base_url, model.model, key, options)
    if openai_url:
        return Endpoint(openai_url, model.model, variable("OPENAI_API_KEY"), options)
    if model.provider == policy.provider:
        name = name if is_key_named else key_variable(policy)
        if policy.base_url:
            return Endpoint(policy.base_url, model.model, variable(name), options)

    url = PROVIDER_URLS.get(model.provider)
    name = name if variable(name) or not variable(_usual_variable(model)) else _usual_variable(model)
    policy_hosts = set(map(host_of, model_endpoints(request.fields()["policy"])))
    if url and variable(name) and name == key_variable(policy) and policy_hosts - {host_of(url)}:
        raise SessionError(
            f"{name} is the key for the policy's endpoint, so it is not sent to {host_of(url)}.",
            hint="Give the proposer a base_url, or a key of its own with api_key_env.",
        )
    if url and variable(name):
        return Endpoint(url, model.model, variable(name), options)
    anywhere = "OPENAI_BASE_URL (and OPENAI_API_KEY, if it needs one) for any OpenAI-compatible endpoint"
    raise SessionError(
        f"There is no key or endpoint for {model.provider}/{model.model}, which is to propose prompts.",
        hint=f"Set {name}, or {anywhere}." if url else f"Set {anywhere}.",
    )


def key_variable(model: Model) -> str:
    """The name of the variable that holds a model's key."""
    return str((model.model_extra or {}).get("api_key_env") or _usual_variable(model))


def _usual_variable(model: Model) -> str:
    return re.sub(r"\W", "_", model.provider).upper() + "_API_KEY"
