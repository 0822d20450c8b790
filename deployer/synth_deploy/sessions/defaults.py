"""What a deployment gives its sessions: default settings, and the keys that it was deployed with."""

from collections.abc import Mapping
from typing import Any

from synth_deploy.common.errors import SessionError
from synth_deploy.contract.json_values import Json
from synth_deploy.contract.rollouts import model_endpoints
from synth_deploy.project.settings import SessionSettings, Settings
from synth_deploy.runtime.deployment import DeploymentRecord, Description
from synth_deploy.runtime.slot.model_names import host_of
from synth_deploy.search.proposer.endpoint import Endpoint, find_endpoint, key_variable
from synth_deploy.search.request import SessionRequest
from synth_deploy.search.variables import Variables, variable
from synth_deploy.sessions.store import SessionStore

SETTINGS = frozenset({"model", "base_url", *SessionSettings.model_fields} - {"session"})
"""The fields of `Settings` that describe a session."""
# Each of these belongs to a model, and is not inherited once the deployment names another.
_GOES_WITH = {"base_url": "model", "policy_options": "model", "proposer_options": "proposer_model"}


def deployed_settings(description: Description) -> Json:
    """The session settings that a revision was deployed with, over those that its script has chosen."""
    saved = description.deployed_with
    # Release 0.2.0 saved no `session`, but only the settings from which that is made.
    chosen = saved.get("session") or saved.get("from_file", {}) | saved.get("flags", {})
    chosen = description.from_script.get("defaults", {}) | chosen
    return {name: value for name, value in chosen.items() if name in SETTINGS}


def default_settings(record: DeploymentRecord, description: Description, store: SessionStore) -> Json:
    """A new session's defaults: the deployment's settings, and for the rest those of the last session."""
    deployed = deployed_settings(description)
    last = store.index.read().get("settings") or record.session or {}
    earlier = last.get("settings", {})
    replaced = {name for name, value in deployed.items() if earlier.get(name) != value}
    defaults = {name: value for name, value in earlier.items() if _GOES_WITH.get(name) not in replaced}
    if "start_from" in defaults and not ((session := store.find(last["session_id"])) and session.run == 0):
        del defaults["start_from"]  # It holds for one session only.
    return defaults | deployed


def build_request(settings: Settings, url: str, fields: Mapping[str, Any]) -> SessionRequest:
    """Build a request from `fields`, in the API's terms, and take whatever they leave out from `settings`."""
    named = next((name for name in ("gepa", "mipro") if fields.get(name)), settings.algorithm)
    fields = {"algorithm": named, **fields, "container_url": url}
    given = SessionRequest.parse({"policy": settings.policy} | fields)
    policy = given.fields()["policy"]
    if (
        settings.base_url
        and policy["provider"] == settings.policy["provider"]
        and not model_endpoints(policy)
    ):
        # Another model of the same provider uses the same key, so it must use the same endpoint.
        endpoint = {
            name: settings.policy[name] for name in settings.policy.keys() & {"base_url", "api_key_env"}
        }
        fields["policy"] = endpoint | policy
    return SessionRequest.from_settings(
        settings.model_copy(update={"algorithm": given.algorithm}), url, fields
    )


def deployment_variables(
    record: DeploymentRecord, description: Description, secrets: Mapping[str, str], request: SessionRequest
) -> Variables:
    """The variables that a session has in its deployment. A secret with no value here gets a placeholder.

    A key that was deployed with a base URL is left out if this session's proposer is on another host.
    """
    values: dict[str, str] = {}
    if revision := record.revision(record.current):
        secret_values = {name: secrets.get(name, "https://secret.invalid") for name in revision.secret_names}
        values = revision.env | secret_values

    def lookup(name: str) -> str:
        return variable(name, values)

    if (endpoint := proposer_endpoint(request, lookup)) is None:
        return lookup
    deployed = SessionRequest.from_settings(Settings.parse(deployed_settings(description)), record.url, {})
    given_with = [
        (key_variable(each), each.base_url) for each in (deployed.policy, deployed.proposer) if each
    ]
    given_with.append(("OPENAI_API_KEY", lookup("OPENAI_BASE_URL")))
    bound = {name for name, url in given_with if url}
    allowed = {name for name, url in given_with if url and host_of(url) == host_of(endpoint.url)}
    return lambda name: "" if name in bound - allowed else lookup(name)


def proposer_endpoint(request: SessionRequest, variables: Variables) -> Endpoint | None:
    """Where the session's proposer is called. None if the variables lack its key or its address."""
    try:
        return find_endpoint(request, variables)
    except SessionError:
        return None


def missing_key(request: SessionRequest) -> SessionError:
    """The error for a session that is to run in a deployment which lacks the proposer's key."""
    proposer = request.proposer or request.policy
    return SessionError(
        f"The deployment has no key or endpoint for {proposer.provider}/{proposer.model}, "
        "which is to propose prompts.",
        hint="Deploy again with --secret for that key, or run it on your machine with --runner here.",
    )
