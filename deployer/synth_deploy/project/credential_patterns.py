"""Recognising credentials: in variable names, file names, file contents and URLs."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

# A secret's known value is searched for in larger files than the patterns, which are slow and can err.
MAX_GUESSED_BYTES = 64 * 1024
MAX_SEARCHED_BYTES = 4 * 1024**2

_LOGIN = re.compile(r"(?P<scheme>https?://)(?P<login>[^\s/'\"]+)@(?P<host>[^\s/'\"@]+)")
_SIGNED_QUERY = re.compile(r"(?i)([?&][\w-]*(?:token|signature|sig|key|credential)=)[^\s&'\"`)]+")
_SECRET_NAME = re.compile(
    r"(?i)((^|_)(API_?KEY|KEY(_ID)?|TOKEN|SECRET|PASS|PAT|CREDENTIALS?)|PASSWORD|PASSWD|_PWD)$"
)
_DOTENV = re.compile(r"(?i)\.env([._-].*|rc|~)?|.*\.env(\.(bak|old|local|txt))?")
_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh"}
_FILES = re.compile(
    r"(?i)[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|htpasswd|modal\.toml|secrets?)|pip\.(conf|ini)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig|.*\.(p12|pfx|jks|keystore|kdbx|ppk|tfstate|tfstate\.backup)"
    r"|\.?(credentials|secrets?)\.(json|toml|ya?ml|ini|cfg)|credentials"
    r"|kaggle\.json|rootkey\.csv|.*_accessKeys\.csv"
    r"|(client_secret|service[_-]account).*\.json|.*api[_-]?keys?(\.txt|\.json)?"
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])")
_OWN_TOKEN = re.compile(rb"sd[tk]_[0-9a-f]{48}")
_TOKENS = re.compile(
    rb"aws_secret_access_key\W{1,6}[A-Za-z0-9+/]{20}"
    rb"|\b(?:sk-(?:proj|ant|or|svcacct|admin)-[\w-]{24}|sk-[A-Za-z0-9]{32}|sk_(?:live|env)_[\w-]{20}"
    rb"|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}|glpat-[\w-]{20}|xai-[A-Za-z0-9]{40}"
    rb"|hf_[A-Za-z]{34}|gsk_[A-Za-z0-9]{40}|xox[bp]-[\w-]{24}|AIza[\w-]{35}|AKIA(?!\w*EXAMPLE)[A-Z2-7]{16}\b)"
    # Without a digit, a value is a placeholder such as your-key-here.
    rb"|(?m:^(?:export )?[A-Z0-9_]*(?:(?:API|ACCESS|SECRET)_KEY|SECRET|PASSWORD|_TOKEN)=[\"']?"
    rb"(?=[\w+/-]{0,99}\d)[\w+/-]{12})"
    rb"|(?:api_key|apiKey|API_KEY|refresh_token|client_secret)"
    rb"[\"']? ?[:=] ?[\"']?(?=[\w/-]{0,99}\d)[\w/-]{24}"
)


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable is named like a secret, or holds a URL with a password."""
    return bool(_SECRET_NAME.search(name) or re.search(r"://[^\s/]+:[^\s/]+@", value))


def is_dotenv(name: str) -> bool:
    return bool(_DOTENV.fullmatch(name))


def has_credential_name(name: str) -> bool:
    """Whether a file's name is that of a .env file or of a known file of credentials."""
    return is_dotenv(name) or bool(_FILES.fullmatch(name))


def is_in_credential_folder(resolved: PurePath) -> bool:
    return not _FOLDERS.isdisjoint(resolved.parts)


def holds_own_token(content: bytes) -> bool:
    """Whether a file holds a deployment's token or URL key."""
    return bool(_OWN_TOKEN.search(content))


def seems_to_hold_key(name: str, content: bytes) -> bool:
    """Whether a file seems to hold a private key or an API token. Data about tokens looks the same."""
    is_private_pem = name.endswith(".pem") and b"CERTIFICATE" not in content and b"PUBLIC KEY" not in content
    return (
        is_private_pem
        or name.endswith(".key")
        or bool(_PRIVATE_KEY.search(content) or _TOKENS.search(content))
    )


def url_logins(texts: Iterable[str]) -> dict[str, str]:
    """The `user:password` that these texts give for each host."""
    matches = (match for text in texts for match in _LOGIN.finditer(os.path.expandvars(text)))
    return {match["host"]: match["login"] for match in matches}


def with_login(url: str, logins: dict[str, str]) -> str:
    """Put the login that `logins` has for the URL's host into the URL."""
    scheme, separator, rest = url.partition("://")
    login = logins.get(rest.partition("/")[0])
    return f"{scheme}{separator}{login}@{rest}" if login else url


def strip_logins(text: str) -> str:
    """Remove the `user:password@` from each URL in the text."""
    return _LOGIN.sub(r"\g<scheme>\g<host>", text)


def without_logins(text: str) -> str:
    """Remove logins from the text's URLs and mask their signatures, for text that is shown or shipped."""
    return _SIGNED_QUERY.sub(r"\1****", strip_logins(text))
